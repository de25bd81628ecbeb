/* broker/links/config.h: the [fabric] section, checked and with its defaults filled in. */
#pragma once
#include "broker/links/address.h"
#include "broker/links/tls.h"
#include "broker/move/fabric.h"

/* Its strings are those of the struct links_config. */
struct link_settings {
    struct fabric_options fabric;
    struct cluster_key key;
    const char *listen;
    struct host_port advertise; /* its host is empty if there is none */
    int64_t peer_timeout;
};

int link_settings_read(const struct links_config *config, struct link_settings *settings,
                       struct reason *reason);
