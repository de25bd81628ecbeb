/* broker/io/parent.h: telling whoever started ferryd how it is doing. */
#pragma once

/** Send `state`, such as "READY=1", to systemd's $NOTIFY_SOCKET if there is one. */
void parent_notify(const char *state);

/** Write the line of --ready-fd and close `fd`. The two addresses may be NULL. */
void parent_report_ready(int fd, const char *name, const char *socket_path, const char *fabric,
                         const char *metrics);
