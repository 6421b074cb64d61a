// Reductions, and whatever maps a row after reducing it: softmax, norms, arg-max.
//
// Tuning parameters:
//
//   TEAM           work-items that share a row; a power of two
//   ACROSS         whether adjacent work-items take adjacent rows, rather than adjacent elements
//                  of one row. The host picks whichever makes them read adjacent memory.
//
// The work-item that reads each element, if TEAM is 4 and THREADS is 8:
//
//            ACROSS = 0             ACROSS = 1
//   row 0    0 1 2 3 0 1 2 3 ...    0 2 4 6 0 2 4 6 ...
//   row 1    4 5 6 7 4 5 6 7 ...    1 3 5 7 1 3 5 7 ...
//
// Other parameters, and generated functions:
//
//   ROWS, COLUMNS  there are ROWS independent rows, and each ends by storing COLUMNS vectors
//   REDUCTIONS     one REDUCE for each reduction; a later one may use the results before it
//   RESULTS        the names of their results
//
//   finish(PASS, row, column, RESULTS)  computes one vector
//
// A team combines its partial results in two levels, in a fixed order, so runs repeat exactly.

#define TEAMS (THREADS / TEAM)
#define LEADERS (TEAM >= 128 ? 16 : TEAM >= 32 ? 4 : 1)
#define SLOT(member) (ACROSS ? (member) * TEAMS + team : team * TEAM + (member))

// Past the end a work-item loads the last term again, since a branch would stall the loads.
// The two levels use separate memory, so a reduction may begin while the last one's result is read.
#define REDUCE(T, result, COMBINE, identity, extent, term)                       \
    T result = identity;                                                         \
    _Pragma("unroll 8") for (int step = 0; step < CEIL_DIV(extent, TEAM); step++) { \
        const int own = step * TEAM + member, r = extent % TEAM ? min(own, extent - 1) : own; \
        const T value = term;                                                    \
        if (r == own) result = COMBINE(result, value);                           \
    }                                                                            \
    if (TEAM > 1) {                                                              \
        local T* partials = (local T*)scratch;                                   \
        local T* totals = (local T*)((local ulong*)scratch + THREADS);           \
        partials[THREAD] = result;                                               \
        barrier(CLK_LOCAL_MEM_FENCE);                                            \
        if (member < LEADERS) {                                                  \
            UNROLL for (int other = LEADERS; other < TEAM; other += LEADERS) {   \
                const T value = partials[SLOT(member + other)];                  \
                result = COMBINE(result, value);                                 \
            }                                                                    \
            totals[THREAD] = result;                                             \
        }                                                                        \
        barrier(CLK_LOCAL_MEM_FENCE);                                            \
        result = totals[SLOT(0)];                                                \
        UNROLL for (int leader = 1; leader < LEADERS; leader++) {                \
            const T value = totals[SLOT(leader)];                                \
            result = COMBINE(result, value);                                     \
        }                                                                        \
    }

ROUTINE void routine(BUFFERS, local void* scratch, int group GATE_PARAMETER) {
    const int team = ACROSS ? THREAD % TEAMS : THREAD / TEAM;
    const int member = ACROSS ? THREAD / TEAMS : THREAD % TEAM;
    // A team past the end repeats the last row, since it must still reach the barriers.
    const int row = min(group * TEAMS + team, ROWS - 1);
    AWAIT
    REDUCTIONS
    if (group * TEAMS + team < ROWS) {
        for (int column = member; column < COLUMNS; column += TEAM)
            store(finish(PASS, row, column, RESULTS));
    }
}
