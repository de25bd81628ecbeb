/* broker/move/ip.h: an IPv4 or IPv6 address with its port. */
#pragma once
#include <netinet/in.h>
#include <stdbool.h>

union ip_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

static inline bool ip_is_v6(const union ip_address *address)
{
    return address->any.sa_family == AF_INET6;
}

static inline socklen_t ip_size(const union ip_address *address)
{
    return ip_is_v6(address) ? sizeof address->v6 : sizeof address->v4;
}

/* Both families keep the port in the same place. */
static inline uint16_t ip_port(const union ip_address *address)
{
    return ntohs(address->v4.sin_port);
}

static inline union ip_address ip_with_port(union ip_address address, uint16_t port)
{
    address.v4.sin_port = htons(port);
    return address;
}

static inline bool ip_is_wildcard(const union ip_address *address)
{
    return ip_is_v6(address) ? IN6_IS_ADDR_UNSPECIFIED(&address->v6.sin6_addr)
                             : address->v4.sin_addr.s_addr == INADDR_ANY;
}

static inline bool ip_is_loopback(const union ip_address *address)
{
    return ip_is_v6(address) ? IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr)
                             : ntohl(address->v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
}
