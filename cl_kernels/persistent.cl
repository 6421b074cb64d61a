// A persistent launch: one kernel that runs many phases, with a barrier across its work-groups.
//
// The kernel interprets a table in the arena, which has an entry for each phase. Phases that differ
// only in their buffers share one case of its `switch`, so the layers of a deep model add no code.
// An entry is WIDTH slots, and a slot is a pair of words:
//
//   0     the case, and whether one work-group runs both this phase and the next: bit 0 if that is
//         the following entry, and bit 1 if it is the start of a loop
//   1     how many phases a loop that ends here has, and its iterations; or zeros
//   2     the size of the weights to prefetch after this phase
//   3     their address
//   4...  the addresses of the routines' buffers
//
// An address is the number of one of the kernel's arguments, and an offset in units of 16 bytes.
// While the work-groups wait for each other, they fetch the next entry into local memory.
//
// OpenCL does not promise that work-groups run at the same time. This is for NVIDIA's GPUs, with no
// more work-groups than the device has units. Even there another client could hold some, so a wait
// gives up after PATIENCE polls and sets `stalled`; the host then launches each phase separately.
// A work-group that gives up returns, so no phase ever runs on incomplete operands.
//
// Every barrier adds exactly ROUND to the counter, so that it may wrap and needs no reset.
//
// Parameters, and the generated function:
//
//   GROUPS, THREADS, WIDTH, PATIENCE
//   run_phase(entry, scratch)  the `switch`

#define ROUND 4096u
#define FIRST_ADDRESS 3

#if PTX
INLINE uint observe(global uint* word) {
    uint value;
    __asm__ volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
    return value;
}
INLINE void announce(global uint* word, uint share) {
    __asm__ volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(word), "r"(share) : "memory");
}
INLINE void prefetch_line(global const char* line) {
    __asm__ volatile("prefetch.global.L2 [%0];" ::"l"(line));
}
INLINE uint cycles(void) {
    uint now;
    __asm__ volatile("mov.u32 %0, %%clock;" : "=r"(now));
    return now;
}
#else  // for tests, with one work-group
#define observe(word) atomic_or(word, 0)
#define announce atomic_add
#define prefetch_line(line)
#define cycles() (began + 1)
#endif

INLINE void fetch_entry(local Slot* entry, global const uint2* from, local const Slot* arguments) {
    // Counting down keeps the first warp free for the barrier.
    for (int slot = THREADS - 1 - THREAD; slot < WIDTH; slot += THREADS) {
        const uint2 words = from[slot];
        if (slot < FIRST_ADDRESS) entry[slot].words = words;
        else entry[slot].address = arguments[words.x].address + (size_t)words.y * 16;
    }
}

// Returns whether all work-groups have arrived, rather than one having given up.
INLINE bool wait_for_all(global uint* counter, global uint* stalled, uint goal) {
    for (uint polls = 1; (int)(observe(counter) - goal) < 0; polls++) {
        if (polls % 1024) continue;
        if (polls >= PATIENCE) *(volatile global uint*)stalled = 1;
        if (observe(stalled)) return false;
    }
    return true;
}

// `times` adds up the cycles of each phase, for the profiler.
INLINE void run_phases(global const uint2* table, int phases, global uint* counter,
                       global uint* stalled, global uint* times, local const Slot* arguments,
                       local Slot* entry, local uint* proceeds, local void* scratch) {
    uint goal = 0, began = 0, iteration = 0;
    if (THREAD == 0) {
        // Rounding down removes the arrivals of faster work-groups. The round cannot complete
        // before this one arrives.
        goal = *(volatile global uint*)counter & ~(ROUND - 1), began = cycles();
        *proceeds = !*(volatile global uint*)stalled;
    }
    fetch_entry(entry, table, arguments);
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int phase = 0; *proceeds;) {
        run_phase(entry, scratch);

        const uint2 loop = entry[1].words;
        const bool repeats = loop.x && ++iteration < loop.y;
        const bool is_alone = entry[0].words.y >> repeats & 1;
        const uint ahead = entry[2].words.x;
        global const char* weights = entry[3].address;
        const int ended = phase++;
        if (repeats) phase -= loop.x;
        else if (loop.x) iteration = 0;
        barrier(CLK_GLOBAL_MEM_FENCE | CLK_LOCAL_MEM_FENCE);

        if (THREAD == 0 && !is_alone && phase < phases) {
            announce(counter, get_group_id(0) ? 1 : ROUND - (GROUPS - 1));
            *proceeds = wait_for_all(counter, stalled, goal += ROUND);
        }
        if (phase < phases) fetch_entry(entry, table + phase * WIDTH, arguments);
        if (THREAD >= 32) {
            const uint first = ((THREAD / 32 - 1) * GROUPS + get_group_id(0)) * 32 + THREAD % 32;
            ROLLED for (uint at = first * 128; at < ahead; at += (THREADS - 32) * GROUPS * 128)
                prefetch_line(weights + at);
        }
        barrier(CLK_GLOBAL_MEM_FENCE | CLK_LOCAL_MEM_FENCE);
        if (get_global_id(0) == 0) {
            const uint now = cycles();
            atomic_add(times + ended, now - began), began = now;
        }
        if (phase == phases) break;
    }
}
