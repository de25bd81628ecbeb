/* tests/broker_races.c: linked into ferryd under ThreadSanitizer.
 *
 * A rail's thread reads a pool on a peer's behalf, as a NIC would. What orders that read before
 * the memory's next use passes through the peer, where the sanitizer cannot follow it. */

/* NOLINTNEXTLINE(bugprone-reserved-identifier) */
const char *__tsan_default_suppressions(void)
{
    return "race:memfd:ferry-pool\n";
}
