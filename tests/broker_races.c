/* tests/broker_races.c: linked into ferryd and links_test under ThreadSanitizer.
 *
 * On a rail's thread, libfabric reads a pool on a peer's behalf, as a NIC would. What orders that
 * read before the memory's next use passes through the peer, where the sanitizer cannot follow it.
 * And links_test aims several pulls at the same bytes. */

/* NOLINTNEXTLINE(bugprone-reserved-identifier) */
const char *__tsan_default_suppressions(void)
{
    return "race:libfabric.so\n";
}
