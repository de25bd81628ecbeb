/* tests/model/lane.pml: one ring of common/lane.h, for the spin model checker.
 *
 * A writer publishes MESSAGES through a chain of slots and waits for each to be released; a reader
 * takes and releases them in any order. Both sleep when they have nothing to do. Either or both may
 * die before any access to shared memory, and the broker then tells the other.
 *
 * Memory is weak: a plain store waits in its processor's buffer, and buffered stores reach memory
 * in any order. A release store follows all earlier ones, and a fence empties the buffer.
 *
 * Assertions check that messages arrive whole and in order, and that no payload is reused while it
 * is held. A lost wake-up shows as an invalid end state. Each WITHOUT_ macro removes one step of
 * the protocol, and must make the check fail. */

#ifndef MESSAGES
#define MESSAGES 3
#endif
#ifdef WITHOUT_LAST_LOOK
#define TAKES_LAST_LOOK false
#else
#define TAKES_LAST_LOOK true
#endif
#define SLOTS 3
#define WRITER 0
#define READER 1

/* Addresses. */
#define STAMP(slot) (slot)
#define NEXT(slot) (SLOTS + (slot))
#define VERDICT(slot) (2 * SLOTS + (slot))
#define ASLEEP(end) (3 * SLOTS + (end))
#define WORDS (3 * SLOTS + 2)

byte memory[WORDS];
byte buffered[2 * WORDS]; /* 1 + the value that is on its way, for each end */
byte buffer_count[2];
byte judged;              /* marks.h: a bit for each slot ... */
bool summary;             /* ... and one that says to look at them */
bool bell[2], is_dead[2], is_declared_dead[2];

byte payload[SLOTS]; /* the message whose tensors the slot lends; 0 once they are reused */
byte held[SLOTS];    /* the message that the reader is looking at */
byte published;

#define BUFFERED(end, address) buffered[(end) * WORDS + (address)]

inline may_die() {
    if
    :: skip
    :: is_dead[me] = true; goto gone
    fi
}

inline store(address, value) {
    atomic {
        may_die();
        buffer_count[me] = buffer_count[me] + (BUFFERED(me, address) == 0);
        BUFFERED(me, address) = (value) + 1
    }
}

inline fence() {
    buffer_count[me] == 0
}

/* lane_must_wake(), and the write to the eventfd. */
inline wake(end) {
    atomic {
        seen = memory[ASLEEP(end)];
        if
        :: seen != 0 && seen != rung -> rung = seen
        :: else -> seen = 0
        fi
    }
    atomic {
        if
        :: seen != 0 -> seen = 0; may_die(); bell[end] = true
        :: else
        fi
    }
}

inline fence_and_wake(end) {
#ifndef WITHOUT_WAKERS_FENCE
    fence();
#endif
    wake(end)
}

/* lane_will_sleep(), the last look, and the wait on the eventfd. */
inline sleep_unless(has_work) {
#ifdef WITHOUT_SLEEP_NUMBERS
    sleeps = 1;
#else
    sleeps++;
#endif
    store(ASLEEP(me), sleeps);
#ifndef WITHOUT_SLEEPERS_FENCE
    fence();
#endif
    if
    :: TAKES_LAST_LOOK && ((has_work) || is_declared_dead[1 - me])
    :: else ->
        atomic { may_die(); skip }
        atomic { bell[me] -> bell[me] = false }
    fi;
    store(ASLEEP(me), 0)
}

proctype store_buffer(byte me) {
    byte address, pick = 1;
end:
    do
    :: atomic {
        buffer_count[me] > 0 ->
        select(pick : 1 .. buffer_count[me]);
        do
        :: BUFFERED(me, address) == 0 -> address++
        :: BUFFERED(me, address) != 0 && pick > 1 -> address++; pick--
        :: else -> break
        od;
        memory[address] = BUFFERED(me, address) - 1;
        BUFFERED(me, address) = 0;
        buffer_count[me]--;
        address = 0
    }
    od
}

proctype writer() {
    byte me = WRITER, sleeps, rung, seen;
    byte sent, in_flight, next, after, drained, slot;
    do
    :: sent < MESSAGES && in_flight < SLOTS - 1 && !is_declared_dead[READER] ->
        d_step {
            do
            :: after == next || payload[after] != 0 -> after++
            :: else -> break
            od;
            sent++;
            in_flight++;
            payload[next] = sent
        }
        store(NEXT(next), after);
        store(VERDICT(next), 0);
#ifndef WITHOUT_RELEASE_ORDER
        fence();
#endif
        atomic {
            store(STAMP(next), sent);
            published = sent;
            next = after;
            after = 0
        }
        fence_and_wake(READER)
    :: in_flight > 0 && summary ->
        /* marks_next(): two exchanges, each a fence. */
        atomic { fence(); may_die(); summary = false }
        atomic { may_die(); drained = judged; judged = 0 }
        d_step {
            do
            :: slot < SLOTS ->
                if
                :: (drained >> slot & 1) && payload[slot] != 0 && memory[VERDICT(slot)] ->
                    assert(held[slot] == 0);
                    payload[slot] = 0;
                    in_flight--
                :: else
                fi;
                slot++
            :: else -> break
            od;
            slot = 0;
            drained = 0
        }
    :: is_declared_dead[READER] -> break
    :: sent == MESSAGES && in_flight == 0 -> break
    :: else -> sleep_unless(summary)
    od;
gone:
    skip
}

proctype reader() {
    byte me = READER, sleeps, rung, seen;
    byte taken, holding, next, slot;
    do
    :: atomic {
        memory[STAMP(next)] == taken + 1 ->
        may_die();
        taken++;
        holding++;
        assert(payload[next] == taken && memory[VERDICT(next)] == 0);
        held[next] = taken;
        assert(memory[NEXT(next)] != next);
        next = memory[NEXT(next)]
    }
    :: atomic {
        holding > 0 ->
        if
        :: held[0] -> slot = 0
        :: held[1] -> slot = 1
        :: held[2] -> slot = 2
        fi;
        assert(payload[slot] == held[slot]);
        held[slot] = 0;
        holding--
    }
        /* ring_judge() and marks_add(). */
        store(VERDICT(slot), 1);
        atomic { fence(); may_die(); judged = judged | 1 << slot; slot = 0 }
        if
        :: !summary -> atomic { may_die(); summary = true }
        :: else
        fi;
        wake(WRITER)
    :: holding == 0 && taken == MESSAGES -> break
    :: holding == 0 && is_declared_dead[WRITER] && memory[STAMP(next)] != taken + 1 ->
        assert(taken == published);
        break
    :: else -> sleep_unless(memory[STAMP(next)] == taken + 1)
    od;
gone:
    skip
}

/* The kernel reports a death only after the process's last store has landed. */
proctype broker(byte end) {
end_idle:
    is_dead[end] && buffer_count[end] == 0;
    is_declared_dead[end] = true;
#ifndef WITHOUT_BROKERS_BELL
    if
    :: memory[ASLEEP(1 - end)] != 0 -> bell[1 - end] = true
    :: else
    fi
#endif
}

init {
    atomic {
        run writer();
        run reader();
        run store_buffer(WRITER);
        run store_buffer(READER);
        run broker(WRITER);
        run broker(READER)
    }
}
