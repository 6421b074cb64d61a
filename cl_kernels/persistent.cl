// A persistent launch: one kernel that runs many phases, with a barrier across its work-groups.
//
// The kernel interprets a table in the arena, which has an entry for each phase. Phases that differ
// only in their buffers share one case of its `switch`, so the layers of a deep model add no code.
// An entry is WIDTH slots, and a slot is a pair of words:
//
//   0     the case, and how many work-groups have work in it
//   1     how many phases a loop that ends here has, and its iterations; or zeros
//   2     the size of the weights to prefetch after this phase, and whether a barrier follows it
//   3     their address
//   4...  the addresses of the routines' buffers
//
// An address is the number of one of the kernel's arguments, and an offset in units of 16 bytes.
//
// The barrier is split. A work-group *arrives* when it has done its work, and goes straight on to
// the next routine, which waits only where it first reads a result (`AWAIT`, in barrier.cl). So the
// barrier's latency hides that of the table, of the routine's first instructions and of its weights.
//
// A launch costs as much as several barriers, so a run's first one may also copy the inputs from the
// host, and its last one the results. transfer.cl has the same copies as kernels of their own.
//
// Parameters, and the generated function:
//
//   GROUPS, THREADS, WIDTH
//   run_phase(entry, scratch, gate)  the `switch`

#define FIRST_ADDRESS 3
#define ARENA ((global uint4*)arguments[0].address)

// A range of the arena, in vectors of 16 bytes, and the address of the pinned memory that mirrors it.
typedef struct { ulong host; uint start, end; } Copy;

INLINE void copy_range(global uint4* to, volatile global const uint4* from, uint start, uint end) {
    ROLLED for (uint at = start + get_group_id(0) * THREADS + THREAD; at < end; at += GROUPS * THREADS)
        to[at] = from[at];
}

INLINE void fetch_entry(local Slot* entry, global const uint2* from, local const Slot* arguments) {
    // Counting down leaves the first warps free to arrive and to poll.
    ROLLED for (int slot = THREADS - 1 - thread_anew(); slot < WIDTH; slot += THREADS) {
        const uint2 words = from[slot];
        if (slot < FIRST_ADDRESS) entry[slot].words = words;
        else entry[slot].address = arguments[words.x].address + (size_t)words.y * 16;
    }
}

// Ends a phase that a barrier follows if it `signals`. `time` gets the cycles of the phase before.
INLINE void leave_phase(local const Slot* entry, bool signals, global uint* counter, local Gate* gate,
                        global uint* time) {
    const uint thread = thread_anew(), group = group_anew();
    const uint workers = entry[0].words.y, ahead = entry[2].words.x;
    global const char* weights = entry[3].address;
    barrier(CLK_GLOBAL_MEM_FENCE | CLK_LOCAL_MEM_FENCE);
    if (signals && thread == 0 && group < workers) arrive(counter);
    if (signals && thread == POLLER) gate->goal += workers, gate->pending = true;
    if (group == 0 && thread == POLLER) {
        atomic_add(time, gate->opened - gate->began);
        gate->began = gate->opened, gate->opened = 0;
    }
    if (thread >= 64) {
        const uint first = ((thread / 32 - 2) * GROUPS + group) * 32 + thread % 32;
        ROLLED for (uint at = first * 128; at < ahead; at += (THREADS - 64) * GROUPS * 128)
            prefetch_line(weights + at);
    }
}

// `entries` has room for two. `times` adds up the cycles of each phase, for the profiler.
//
// The loop holds as little as it can across a routine. The largest routines need every register, and
// a spilled one costs each phase a trip to the second-level cache.
INLINE void run_phases(global const uint2* table, int phases, global uint* counter,
                       global uint* stalled, global uint* times, Copy inputs, Copy results,
                       local const Slot* arguments, local Slot* entries, local Gate* gate,
                       local void* scratch) {
    if (THREAD == POLLER)
        *gate = (Gate){counter, stalled, inputs.end ? GROUPS : 0, true, false, 0, cycles()};
    fetch_entry(entries, table, arguments);
    copy_range(ARENA, (global const uint4*)inputs.host, inputs.start, inputs.end);
    barrier(CLK_GLOBAL_MEM_FENCE | CLK_LOCAL_MEM_FENCE);
    if (inputs.end && THREAD == 0) arrive(counter);
    for (int phase = 0, last = 0, side = 0, iteration = 0; phase < phases; side ^= 1) {
        local const Slot* entry = entries + side * WIDTH;
        const uint2 loop = entry[1].words;
        int next = phase + 1;
        if (loop.x && ++iteration < loop.y) next -= loop.x;
        else if (loop.x) iteration = 0;
        if (next < phases) fetch_entry(entries + (side ^ 1) * WIDTH, table + next * WIDTH, arguments);

        // An idle work-group waits too, or its prefetches would run far ahead.
        if (group_anew() < entry[0].words.y) run_phase(entry, scratch, gate);
        else await(gate);
        leave_phase(entry, next < phases ? entry[2].words.y : results.end, counter, gate, times + last);
        last = phase, phase = next;
    }
    if (get_global_id(0) == POLLER) atomic_add(times + phases - 1, cycles() - gate->began);
    if (results.end) {
        // The range starts with the stall flag, which another work-group may not have set yet.
        global uint4* host = (global uint4*)results.host;
        if (await(gate)) copy_range(host, ARENA, results.start + 1, results.end);
        else host[results.start] = 1;
    }
    // The last work-group to leave resets the counter, unless that holds the mark of a stall.
    if (THREAD == 0 && atomic_inc(counter + 1) == GROUPS - 1) {
        atomic_and(counter, STALLED);
        counter[1] = 0;
    }
}
