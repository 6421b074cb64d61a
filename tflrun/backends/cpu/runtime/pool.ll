; Runs a table of steps (see blueprint.py) on a pool of threads (see pool.py).
;
; The caller leads: it deals each step's tasks out to the seats, and then works like any other
; thread. A thread takes tasks from the front of its own seat, so that it meets the same rows layer
; after layer, and then from the back of the others. A step ends when its tasks are done, not when
; every thread has come, so a thread that is asleep or has no core holds nothing up.
;
; PAUSE stands for the processor's instruction for a busy wait.

%Seat = type {
  i64, [15 x i64],  ; 0: the tasks left, as end << 32 | first
  i64,              ; 2: whether its thread is asleep
  ptr,              ; 3: the lock that it sleeps on
  ptr,              ; 4: the pool
  i64, [12 x i64]   ; 5: its number
}
%Pool = type {
  i64,              ; 0: how many steps have been dealt
  ptr,              ; 1: the cells of the running program
  ptr, [13 x i64],  ; 2: the running step
  i64, [15 x i64],  ; 4: how many of its tasks are not done
  i64,              ; 6: the number of seats
  ptr,              ; 7: acquire(lock, wait)
  ptr,              ; 8: release(lock)
  ptr, [12 x i64],  ; 9: yield()
  [0 x %Seat]       ; 11
}

; Runs the steps from %first up to %end. Without a pool, the caller runs them alone.
define void @run(ptr %pool, ptr %cells, ptr %first, ptr %end) nounwind {
entry:
  br label %check
check:
  %step = phi ptr [%first, %entry], [%next, %alone], [%next, %shared]
  %finished = icmp eq ptr %step, %end
  br i1 %finished, label %exit, label %choose
choose:
  %tasks = load i64, ptr %step
  %next = call ptr @task_start(ptr %step, i64 %tasks)
  %single = icmp eq i64 %tasks, 1
  %no_pool = icmp eq ptr %pool, null
  %serial = or i1 %single, %no_pool
  br i1 %serial, label %alone, label %shared
alone:
  call void @run_tasks(ptr %cells, ptr %step, i64 0, i64 %tasks, i64 0)
  br label %check
shared:
  call void @deal(ptr %pool, ptr %cells, ptr %step, i64 %tasks)
  call void @work(ptr %pool, i64 0)
  call void @await_tasks(ptr %pool)
  br label %check
exit:
  ret void
}

; A thread's whole life: it watches for steps for about a millisecond, and then sleeps.
define void @serve(ptr %seat) nounwind {
entry:
  %asleep = getelementptr %Seat, ptr %seat, i64 0, i32 2
  %lock.at = getelementptr %Seat, ptr %seat, i64 0, i32 3
  %lock = load ptr, ptr %lock.at
  %pool.at = getelementptr %Seat, ptr %seat, i64 0, i32 4
  %pool = load ptr, ptr %pool.at
  %number.at = getelementptr %Seat, ptr %seat, i64 0, i32 5
  %number = load i64, ptr %number.at
  %acquire.at = getelementptr %Pool, ptr %pool, i64 0, i32 7
  %acquire = load ptr, ptr %acquire.at
  br label %help
help:
  %seen = load atomic i64, ptr %pool acquire, align 8
  call void @work(ptr %pool, i64 %number)
  br label %watch
watch:
  %spins = phi i64 [0, %help], [%more, %idle]
  %dealt = load atomic i64, ptr %pool monotonic, align 8
  %same = icmp eq i64 %dealt, %seen
  br i1 %same, label %idle, label %help
idle:
  %more = call i64 @spin(ptr %pool, i64 %spins)
  %tired = icmp eq i64 %more, 16384
  br i1 %tired, label %sleep, label %watch
sleep:
  ; A step that is dealt just now may be missed. The others do its tasks, and the next one wakes us.
  store atomic i64 1, ptr %asleep seq_cst, align 8
  call i32 %acquire(ptr %lock, i32 1)
  br label %help
}

define internal void @deal(ptr %pool, ptr %cells, ptr %step, i64 %tasks) nounwind {
entry:
  %cells.at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  store ptr %cells, ptr %cells.at
  %step.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  store ptr %step, ptr %step.at
  %undone = getelementptr %Pool, ptr %pool, i64 0, i32 4
  store atomic i64 %tasks, ptr %undone monotonic, align 8
  %seats.at = getelementptr %Pool, ptr %pool, i64 0, i32 6
  %seats = load i64, ptr %seats.at
  %spare = sub i64 %seats, 1
  br label %fill
fill:
  %number = phi i64 [0, %entry], [%following, %fill]
  %first = phi i64 [0, %entry], [%end, %fill]
  %following = add i64 %number, 1
  %share = mul i64 %following, %tasks
  %rounded = add i64 %share, %spare
  %end = udiv i64 %rounded, %seats
  %high = shl i64 %end, 32
  %range = or i64 %high, %first
  %seat = getelementptr %Pool, ptr %pool, i64 0, i32 11, i64 %number
  store atomic i64 %range, ptr %seat release, align 8
  %filled = icmp eq i64 %following, %seats
  br i1 %filled, label %announce, label %fill
announce:
  atomicrmw add ptr %pool, i64 1 release
  br label %visit
visit:
  %other = phi i64 [1, %announce], [%later, %visited]
  %asleep = getelementptr %Pool, ptr %pool, i64 0, i32 11, i64 %other, i32 2
  %state = load atomic i64, ptr %asleep acquire, align 8
  %awake = icmp eq i64 %state, 0
  br i1 %awake, label %visited, label %wake
wake:
  store atomic i64 0, ptr %asleep monotonic, align 8
  %lock.at = getelementptr %Pool, ptr %pool, i64 0, i32 11, i64 %other, i32 3
  %lock = load ptr, ptr %lock.at
  %release.at = getelementptr %Pool, ptr %pool, i64 0, i32 8
  %release = load ptr, ptr %release.at
  call void %release(ptr %lock)
  br label %visited
visited:
  %later = add i64 %other, 1
  %all = icmp eq i64 %later, %seats
  br i1 %all, label %exit, label %visit
exit:
  ret void
}

; Empties each seat in turn, starting from this thread's own.
define internal void @work(ptr %pool, i64 %own) nounwind {
entry:
  %seats.at = getelementptr %Pool, ptr %pool, i64 0, i32 6
  %seats = load i64, ptr %seats.at
  br label %look
look:
  %number = phi i64 [%own, %entry], [%number, %claim], [%number, %perform], [%wrapped, %move_on]
  %done = phi i64 [0, %entry], [%done, %claim], [%done.more, %perform], [%done, %move_on]
  %seat = getelementptr %Pool, ptr %pool, i64 0, i32 11, i64 %number
  %range = load atomic i64, ptr %seat monotonic, align 8
  %first = and i64 %range, 4294967295
  %end = lshr i64 %range, 32
  %empty = icmp eq i64 %first, %end
  br i1 %empty, label %move_on, label %claim
claim:
  %at_home = icmp eq i64 %number, %own
  %last = sub i64 %end, 1
  %task = select i1 %at_home, i64 %first, i64 %last
  %change = select i1 %at_home, i64 1, i64 -4294967296
  %rest = add i64 %range, %change
  %outcome = cmpxchg ptr %seat, i64 %range, i64 %rest acquire monotonic
  %won = extractvalue {i64, i1} %outcome, 1
  br i1 %won, label %perform, label %look
perform:
  ; Only now is the step known: it cannot end while this thread holds one of its tasks.
  %cells.at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %cells = load ptr, ptr %cells.at
  %step.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %step = load ptr, ptr %step.at
  %after = add i64 %task, 1
  call void @run_tasks(ptr %cells, ptr %step, i64 %task, i64 %after, i64 %own)
  %done.more = add i64 %done, 1
  br label %look
move_on:
  %following = add i64 %number, 1
  %past = icmp eq i64 %following, %seats
  %wrapped = select i1 %past, i64 0, i64 %following
  %around = icmp eq i64 %wrapped, %own
  br i1 %around, label %report, label %look
report:
  %undone = getelementptr %Pool, ptr %pool, i64 0, i32 4
  atomicrmw sub ptr %undone, i64 %done release
  ret void
}

define internal void @await_tasks(ptr %pool) nounwind {
entry:
  %undone = getelementptr %Pool, ptr %pool, i64 0, i32 4
  br label %watch
watch:
  %spins = phi i64 [0, %entry], [%more, %idle]
  %left = load atomic i64, ptr %undone acquire, align 8
  %none = icmp eq i64 %left, 0
  br i1 %none, label %exit, label %idle
idle:
  %more = call i64 @spin(ptr %pool, i64 %spins)
  br label %watch
exit:
  ret void
}

; One turn of a busy wait, counted. Now and then it offers the core to a thread that has none.
define internal i64 @spin(ptr %pool, i64 %spins) nounwind {
entry:
  PAUSE
  %more = add i64 %spins, 1
  %phase = and i64 %more, 511
  %due = icmp eq i64 %phase, 0
  br i1 %due, label %offer, label %exit
offer:
  %yield.at = getelementptr %Pool, ptr %pool, i64 0, i32 9
  %yield = load ptr, ptr %yield.at
  call i32 %yield()
  br label %exit
exit:
  ret i64 %more
}

define internal void @run_tasks(ptr %cells, ptr %step, i64 %first, i64 %end, i64 %seat) nounwind {
entry:
  %start = call ptr @task_start(ptr %step, i64 %first)
  %stop = call ptr @task_start(ptr %step, i64 %end)
  br label %perform
perform:
  %call = phi ptr [%start, %entry], [%next, %perform]
  %words = load i64, ptr %call
  %cell.at = getelementptr i64, ptr %call, i64 1
  %cell = load i64, ptr %cell.at
  %routine.at = getelementptr ptr, ptr %cells, i64 %cell
  %routine = load ptr, ptr %routine.at
  %operands = getelementptr i64, ptr %call, i64 2
  call void %routine(ptr %cells, ptr %operands, i64 %seat)
  %next = getelementptr i64, ptr %call, i64 %words
  %finished = icmp eq ptr %next, %stop
  br i1 %finished, label %exit, label %perform
exit:
  ret void
}

define internal ptr @task_start(ptr %step, i64 %task) nounwind {
  %starts = getelementptr i64, ptr %step, i64 1
  %start.at = getelementptr i64, ptr %starts, i64 %task
  %start = load i64, ptr %start.at
  %call = getelementptr i64, ptr %step, i64 %start
  ret ptr %call
}
