; Runs a table of phases (see executable.py) on a pool of threads (see pool.py).
;
; The calling thread distributes each phase's tasks over the first workers' queues, and then acts as
; worker 0. A worker takes tasks from the front of its own queue, so that it meets the same rows in
; layer after layer, and then steals from the back of the others. A phase ends when its tasks are
; done, not when every worker has arrived, so one that is asleep or has no core delays nothing.
;
; A barrier's cost is the cache lines that pass between cores. So a worker watches only its own
; queue, which has all that it needs. Where each has a single task, only the caller steals.
;
; pool.py replaces PAUSE by the processor's hint for a spin loop and FLUSHING by its value, and keeps
; MXCSR only for x86.

%Worker = type {
  i64,              ; 0: its queue: the tasks left, as end << 32 | first
  ptr, ptr,         ; 1: their program's cells; 2: their phase
  i64, [12 x i64],  ; 3: how many queues it may steal from
  i64,              ; 5: whether its thread is asleep
  ptr,              ; 6: the lock that it sleeps on
  ptr,              ; 7: the pool
  i64, [12 x i64]   ; 8: its number
}
%Pool = type {
  i64, [15 x i64],  ; 0: how many of the running phase's tasks are not done
  i64,              ; 2: the number of workers
  ptr,              ; 3: acquire(lock, wait)
  ptr,              ; 4: release(lock)
  ptr, [12 x i64],  ; 5: yield()
  [0 x %Worker]     ; 7
}
%Jump = type {
  i64, i64,         ; 0: no tasks; 1: its words, with the moves that follow
  i64,              ; 2: the distance to its target
  {i64, i64},       ; 3: its condition
  i64, i64,         ; 4: how often it has been reached; 5: how often it was not taken
  i64               ; 6: the count at which it pauses
}

; Runs the phases from %first up to %end. Without a pool, the caller runs them alone.
; Returns null, or the jump that has paused; the caller then resumes at that jump's target.
define ptr @run(ptr %pool, ptr %cells, ptr %first, ptr %end) nounwind {
entry:
  %mode = call i32 @float_mode(ptr %cells)
  %callers = call i32 @swap_float_mode(i32 %mode)
  br label %check
check:
  %phase = phi ptr [%first, %entry], [%next, %alone], [%next, %shared], [%following, %jump]
  %finished = icmp eq ptr %phase, %end
  br i1 %finished, label %exit, label %choose
choose:
  %tasks = load i64, ptr %phase
  %is_jump = icmp eq i64 %tasks, 0
  br i1 %is_jump, label %jump, label %compute
jump:
  %following = call ptr @follow(ptr %cells, ptr %phase)
  %paused = icmp eq ptr %following, null
  br i1 %paused, label %exit, label %check
compute:
  %next = call ptr @task_start(ptr %phase, i64 %tasks)
  %single = icmp eq i64 %tasks, 1
  %no_pool = icmp eq ptr %pool, null
  %serial = or i1 %single, %no_pool
  br i1 %serial, label %alone, label %shared
alone:
  call void @run_tasks(ptr %cells, ptr %phase, i64 0, i64 %tasks, i64 0, i1 true)
  br label %check
shared:
  %width = call i64 @distribute(ptr %pool, ptr %cells, ptr %phase, i64 %tasks)
  call void @work(ptr %pool, i64 0, i64 %width)
  call void @await_tasks(ptr %pool)
  br label %check
exit:
  %stop = phi ptr [null, %check], [%phase, %jump]
  call i32 @swap_float_mode(i32 %callers)
  ret ptr %stop
}

define internal i32 @float_mode(ptr %cells) nounwind {
  %at = getelementptr ptr, ptr %cells, i64 4  ; FLOAT_MODE
  %mode = load i32, ptr %at
  ret i32 %mode
}

; Sets whether this thread flushes subnormal floats, and returns the mode that it had.
define internal i32 @swap_float_mode(i32 %mode) nounwind {
entry:
  %word = alloca i32
  store i32 0, ptr %word
  call void @llvm.x86.sse.stmxcsr(ptr %word)
  %before = load i32, ptr %word
  %old = and i32 %before, FLUSHING
  %same = icmp eq i32 %old, %mode
  br i1 %same, label %exit, label %change
change:
  %others = xor i32 %before, %old
  %after = or i32 %others, %mode
  store i32 %after, ptr %word
  call void @llvm.x86.sse.ldmxcsr(ptr %word)
  br label %exit
exit:
  ret i32 %old
}

; Makes a jump's moves, and returns the phase that follows it, or null if it is time to pause.
define ptr @follow(ptr %cells, ptr %jump) nounwind {
entry:
  %words.at = getelementptr %Jump, ptr %jump, i64 0, i32 1
  %words = load i64, ptr %words.at
  %end = getelementptr i64, ptr %jump, i64 %words
  %first = getelementptr %Jump, ptr %jump, i64 1
  br label %check
check:
  %move = phi ptr [%first, %entry], [%move.next, %copy]
  %moved = icmp eq ptr %move, %end
  br i1 %moved, label %decide, label %copy
copy:
  %to = call ptr @address(ptr %cells, ptr %move)
  %from.at = getelementptr i64, ptr %move, i64 2
  %from = call ptr @address(ptr %cells, ptr %from.at)
  %bytes.at = getelementptr i64, ptr %move, i64 4
  %bytes = load i64, ptr %bytes.at
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %bytes, i1 false)
  %move.next = getelementptr i64, ptr %move, i64 5
  br label %check
decide:
  %reached.at = getelementptr %Jump, ptr %jump, i64 0, i32 4
  %before = load i64, ptr %reached.at
  %reached = add i64 %before, 1
  store i64 %reached, ptr %reached.at
  %place = getelementptr %Jump, ptr %jump, i64 0, i32 3
  %condition.at = call ptr @address(ptr %cells, ptr %place)
  %condition = load i8, ptr %condition.at
  %stays = icmp eq i8 %condition, 0
  br i1 %stays, label %fall_through, label %take
fall_through:
  %untaken.at = getelementptr %Jump, ptr %jump, i64 0, i32 5
  %untaken = load i64, ptr %untaken.at
  %untaken.more = add i64 %untaken, 1
  store i64 %untaken.more, ptr %untaken.at
  ret ptr %end
take:
  %distance.at = getelementptr %Jump, ptr %jump, i64 0, i32 2
  %distance = load i64, ptr %distance.at
  %target = getelementptr i64, ptr %jump, i64 %distance
  %pause.at = getelementptr %Jump, ptr %jump, i64 0, i32 6
  %pause = load i64, ptr %pause.at
  %due = icmp sge i64 %reached, %pause
  %next = select i1 %due, ptr null, ptr %target
  ret ptr %next
}

; Resolves a cell and an offset.
define internal ptr @address(ptr %cells, ptr %place) nounwind {
  %fields = load {i64, i64}, ptr %place
  %cell = extractvalue {i64, i64} %fields, 0
  %offset = extractvalue {i64, i64} %fields, 1
  %base.at = getelementptr ptr, ptr %cells, i64 %cell
  %base = load ptr, ptr %base.at
  %address = getelementptr i8, ptr %base, i64 %offset
  ret ptr %address
}

declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)

; A worker thread's main loop: it spins for about a millisecond between phases, and then sleeps.
define void @serve(ptr %worker) nounwind {
entry:
  %reach.at = getelementptr %Worker, ptr %worker, i64 0, i32 3
  %asleep = getelementptr %Worker, ptr %worker, i64 0, i32 5
  %lock.at = getelementptr %Worker, ptr %worker, i64 0, i32 6
  %lock = load ptr, ptr %lock.at
  %pool.at = getelementptr %Worker, ptr %worker, i64 0, i32 7
  %pool = load ptr, ptr %pool.at
  %number.at = getelementptr %Worker, ptr %worker, i64 0, i32 8
  %number = load i64, ptr %number.at
  %acquire.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %acquire = load ptr, ptr %acquire.at
  br label %help
help:
  %reach = load atomic i64, ptr %reach.at monotonic, align 8
  call void @work(ptr %pool, i64 %number, i64 %reach)
  br label %watch
watch:
  %spins = phi i64 [0, %help], [%more, %idle]
  %range = load atomic i64, ptr %worker acquire, align 8
  %empty = call i1 @is_empty(i64 %range)
  br i1 %empty, label %idle, label %help
idle:
  %more = call i64 @spin(ptr %pool, i64 %spins)
  %timed_out = icmp eq i64 %more, 16384
  br i1 %timed_out, label %sleep, label %watch
sleep:
  ; This worker may miss a phase that starts now. Others steal its tasks, and the next wakes it.
  store atomic i64 1, ptr %asleep seq_cst, align 8
  call i32 %acquire(ptr %lock, i32 1)
  br label %help
}

; Gives equal shares of the tasks to as many workers as can have one, and returns their number.
define internal i64 @distribute(ptr %pool, ptr %cells, ptr %phase, i64 %tasks) nounwind {
entry:
  store atomic i64 %tasks, ptr %pool monotonic, align 8
  %workers.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %workers = load i64, ptr %workers.at
  %plenty = icmp ugt i64 %tasks, %workers
  %width = select i1 %plenty, i64 %workers, i64 %tasks
  %reach = select i1 %plenty, i64 %workers, i64 0
  %spare = sub i64 %width, 1
  br label %fill
fill:
  %number = phi i64 [0, %entry], [%following, %fill]
  %first = phi i64 [0, %entry], [%end, %fill]
  %following = add i64 %number, 1
  %share = mul i64 %following, %tasks
  %rounded = add i64 %share, %spare
  %end = udiv i64 %rounded, %width
  %high = shl i64 %end, 32
  %range = or i64 %high, %first
  %worker = getelementptr %Pool, ptr %pool, i64 0, i32 7, i64 %number
  %cells.at = getelementptr %Worker, ptr %worker, i64 0, i32 1
  store ptr %cells, ptr %cells.at
  %phase.at = getelementptr %Worker, ptr %worker, i64 0, i32 2
  store ptr %phase, ptr %phase.at
  %reach.at = getelementptr %Worker, ptr %worker, i64 0, i32 3
  store atomic i64 %reach, ptr %reach.at monotonic, align 8
  store atomic i64 %range, ptr %worker release, align 8
  %filled = icmp eq i64 %following, %width
  br i1 %filled, label %visit, label %fill
visit:
  %other = phi i64 [1, %fill], [%later, %visited]
  %asleep = getelementptr %Pool, ptr %pool, i64 0, i32 7, i64 %other, i32 5
  %state = load atomic i64, ptr %asleep acquire, align 8
  %awake = icmp eq i64 %state, 0
  br i1 %awake, label %visited, label %wake
wake:
  store atomic i64 0, ptr %asleep monotonic, align 8
  %lock.at = getelementptr %Pool, ptr %pool, i64 0, i32 7, i64 %other, i32 6
  %lock = load ptr, ptr %lock.at
  %release.at = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %release = load ptr, ptr %release.at
  call void %release(ptr %lock)
  br label %visited
visited:
  %later = add i64 %other, 1
  %all = icmp eq i64 %later, %width
  br i1 %all, label %exit, label %visit
exit:
  ret i64 %width
}

; Empties this worker's own queue, and then the first %reach queues, if it is among them.
define internal void @work(ptr %pool, i64 %own, i64 %reach) nounwind {
entry:
  br label %look
look:
  %number = phi i64 [%own, %entry], [%number, %claim], [%number, %perform], [%wrapped, %move_on]
  %done = phi i64 [0, %entry], [%done, %claim], [%done.more, %perform], [%done, %move_on]
  %successor = phi i64 [0, %entry], [%successor, %claim], [%after, %perform], [%successor, %move_on]
  %worker = getelementptr %Pool, ptr %pool, i64 0, i32 7, i64 %number
  %range = load atomic i64, ptr %worker monotonic, align 8
  %empty = call i1 @is_empty(i64 %range)
  br i1 %empty, label %emptied, label %claim
claim:
  %first = and i64 %range, 4294967295
  %end = lshr i64 %range, 32
  %is_own = icmp eq i64 %number, %own
  %last = sub i64 %end, 1
  %task = select i1 %is_own, i64 %first, i64 %last
  %change = select i1 %is_own, i64 1, i64 -4294967296
  %rest = add i64 %range, %change
  %outcome = cmpxchg ptr %worker, i64 %range, i64 %rest acquire monotonic
  %won = extractvalue {i64, i1} %outcome, 1
  br i1 %won, label %perform, label %look
perform:
  ; Only now is the phase known: it cannot end while this thread holds one of its tasks.
  %cells.at = getelementptr %Worker, ptr %worker, i64 0, i32 1
  %cells = load ptr, ptr %cells.at
  %phase.at = getelementptr %Worker, ptr %worker, i64 0, i32 2
  %phase = load ptr, ptr %phase.at
  %after = add i64 %task, 1
  %continues = icmp eq i64 %task, %successor
  %mode = call i32 @float_mode(ptr %cells)
  call i32 @swap_float_mode(i32 %mode)
  call void @run_tasks(ptr %cells, ptr %phase, i64 %task, i64 %after, i64 %own, i1 %continues)
  %done.more = add i64 %done, 1
  br label %look
emptied:
  %steals = icmp ult i64 %own, %reach
  br i1 %steals, label %move_on, label %report
move_on:
  %following = add i64 %number, 1
  %past = icmp eq i64 %following, %reach
  %wrapped = select i1 %past, i64 0, i64 %following
  %around = icmp eq i64 %wrapped, %own
  br i1 %around, label %report, label %look
report:
  atomicrmw sub ptr %pool, i64 %done release
  ret void
}

define internal i1 @is_empty(i64 %range) nounwind {
  %first = and i64 %range, 4294967295
  %end = lshr i64 %range, 32
  %empty = icmp eq i64 %first, %end
  ret i1 %empty
}

define internal void @await_tasks(ptr %pool) nounwind {
entry:
  br label %watch
watch:
  %spins = phi i64 [0, %entry], [%more, %idle]
  %left = load atomic i64, ptr %pool acquire, align 8
  %none = icmp eq i64 %left, 0
  br i1 %none, label %exit, label %idle
idle:
  %more = call i64 @spin(ptr %pool, i64 %spins)
  br label %watch
exit:
  ret void
}

; Spins once and returns the new count. Now and then it yields, in case a worker has no core.
define internal i64 @spin(ptr %pool, i64 %spins) nounwind {
entry:
  PAUSE
  %more = add i64 %spins, 1
  %low = and i64 %more, 511
  %due = icmp eq i64 %low, 0
  br i1 %due, label %offer, label %exit
offer:
  %yield.at = getelementptr %Pool, ptr %pool, i64 0, i32 5
  %yield = load ptr, ptr %yield.at
  call i32 %yield()
  br label %exit
exit:
  ret i64 %more
}

; Makes the calls of some tasks. A worker that %continues from the task before skips preludes.
define internal void @run_tasks(
  ptr %cells, ptr %phase, i64 %first, i64 %end, i64 %worker, i1 %continues
) nounwind {
entry:
  %start = call ptr @task_start(ptr %phase, i64 %first)
  %stop = call ptr @task_start(ptr %phase, i64 %end)
  br label %read
read:
  %call = phi ptr [%start, %entry], [%resume, %prelude], [%next, %perform]
  %words = load i64, ptr %call
  %is_prelude = icmp slt i64 %words, 0
  br i1 %is_prelude, label %prelude, label %perform
prelude:
  %length = sub i64 0, %words
  %skipped = select i1 %continues, i64 %length, i64 1
  %resume = getelementptr i64, ptr %call, i64 %skipped
  br label %read
perform:
  call void @make_call(ptr %cells, ptr %call, i64 %words, i64 %worker)
  %next = getelementptr i64, ptr %call, i64 %words
  %finished = icmp eq ptr %next, %stop
  br i1 %finished, label %exit, label %read
exit:
  ret void
}

; Resolves a call's pointers, so that no routine needs code for that, and calls its routine.
define internal void @make_call(ptr %cells, ptr %call, i64 %words, i64 %worker) nounwind {
entry:
  %pointers = alloca ptr, i64 %words  ; a few more than are needed
  %cell.at = getelementptr i64, ptr %call, i64 1
  %ranges = getelementptr i64, ptr %call, i64 2
  %first = getelementptr i64, ptr %call, i64 6
  %end = getelementptr i64, ptr %call, i64 %words
  br label %check
check:
  %from = phi ptr [%first, %entry], [%from.next, %resolve]
  %to = phi ptr [%pointers, %entry], [%to.next, %resolve]
  %resolved = icmp eq ptr %from, %end
  br i1 %resolved, label %invoke, label %resolve
resolve:
  %fields = load {i64, i64, i64}, ptr %from
  %base.cell = extractvalue {i64, i64, i64} %fields, 0
  %offset = extractvalue {i64, i64, i64} %fields, 1
  %stride = extractvalue {i64, i64, i64} %fields, 2
  %base.at = getelementptr ptr, ptr %cells, i64 %base.cell
  %base = load ptr, ptr %base.at
  %own = mul i64 %stride, %worker
  %bytes = add i64 %offset, %own
  %pointer = getelementptr i8, ptr %base, i64 %bytes
  store ptr %pointer, ptr %to
  %from.next = getelementptr i64, ptr %from, i64 3
  %to.next = getelementptr ptr, ptr %to, i64 1
  br label %check
invoke:
  %cell = load i64, ptr %cell.at
  %routine.at = getelementptr ptr, ptr %cells, i64 %cell
  %routine = load ptr, ptr %routine.at
  call void %routine(ptr %ranges, ptr %pointers)
  ret void
}

define internal ptr @task_start(ptr %phase, i64 %task) nounwind {
  %starts = getelementptr i64, ptr %phase, i64 1
  %start.at = getelementptr i64, ptr %starts, i64 %task
  %start = load i64, ptr %start.at
  %call = getelementptr i64, ptr %phase, i64 %start
  ret ptr %call
}
