/* broker/core/report.h: counters live in shared cells while their clients do. These keep what was
 * counted there, so that totals never fall. Call them just before the cell is given back. */
#pragma once

struct client;
struct port;

void report_retire_client(struct client *client);
void report_retire_port(struct port *port);
