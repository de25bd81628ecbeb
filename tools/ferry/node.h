/* node.h: one node's place in a job of several: its broker's name, the address at which the others
 * reach it, and the shared folder in which they look that up. */
#pragma once

#include <limits.h>
#include <netdb.h>

#include "tools/ferry/cli.h"

struct node {
    char name[FERRY_NAME_MAX + 1];
    char host[NI_MAXHOST];
    char folder[PATH_MAX];
    int claim; /* a locked file in the folder, which keeps the name ours */
};

/** Work these out from the flags of `ferry run`, from Slurm and from torchrun, and claim the name.
 * Returns an exit status, having said what is wrong. */
int node_join(const struct call *call, const char *key_file, struct node *node);

/** Give up the name. The last node to leave removes the folder. */
void node_leave(struct node *node);
