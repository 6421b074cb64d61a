// A barrier across the work-groups of one launch, so that a persistent launch can run many phases.
//
// OpenCL does not promise that work-groups run at the same time. This is for NVIDIA's GPUs, with no
// more work-groups than the device has units. Even there another client could hold some, so a wait
// gives up after PATIENCE polls and sets `stalled`; the host then launches each phase separately.
//
// Every barrier adds exactly ROUND to the counter, so that it may wrap and needs no reset.

#define ROUND 4096u

INLINE uint observe(global uint* word) {
    uint value;
    __asm__ volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
    return value;
}

// Returns the counter's value at the launch's start. Rounding down removes the arrivals of faster
// work-groups, and the round cannot complete before this one arrives.
INLINE uint first_round(global uint* counter) {
    return THREAD == 0 ? *(volatile global uint*)counter & ~(ROUND - 1) : 0;
}

static __attribute__((noinline)) void wait_for_all(global uint* counter, global uint* stalled,
                                                   uint goal) {
    barrier(CLK_GLOBAL_MEM_FENCE | CLK_LOCAL_MEM_FENCE);
    if (THREAD == 0) {
        const uint share = get_group_id(0) ? 1 : ROUND - ((uint)get_num_groups(0) - 1);
        __asm__ volatile("red.release.gpu.global.add.u32 [%0], %1;"
                         :: "l"(counter), "r"(share) : "memory");
        for (uint polls = 1; (int)(observe(counter) - goal) < 0; polls++) {
            if (polls % 1024) continue;
            if (polls >= PATIENCE) *(volatile global uint*)stalled = 1;
            if (observe(stalled)) break;
        }
    }
    barrier(CLK_GLOBAL_MEM_FENCE | CLK_LOCAL_MEM_FENCE);
}

// Starts bringing the next phase's weights from memory into the shared cache.
INLINE void prefetch_constants(global const char* start, uint size, uint threads) {
    ROLLED for (uint at = (uint)get_global_id(0) * 128; at < size; at += threads * 128)
        __asm__ volatile("prefetch.global.L2 [%0];" ::"l"(start + at));
}

// Records the time at which a phase ended, in cycles, for the profiler.
INLINE void stamp(global uint* slot) {
    if (get_global_id(0) == 0) {
        uint now;
        __asm__ volatile("mov.u32 %0, %%clock;" : "=r"(now));
        *slot = now;
    }
}
