; A run on several threads: those of the caller's parallel function, or those of the engine's own pool.
; Both kinds help through machine.ll's mailbox. posix.ll or windows.ll has the system's part.

; The caller's threads

; One run: the engine, the threads that have arrived, whether it is over, and its status.
%Run = type { ptr, i32, i32, i32 }

; The first thread to arrive runs the plan, and does the share of any that is late. The others help until it is over.
define internal void @job(ptr %run) #1 {
entry:
  %engine = load ptr, ptr %run
  %count.at = getelementptr %Run, ptr %run, i32 0, i32 1
  %over.at = getelementptr %Run, ptr %run, i32 0, i32 2
  %ticket = atomicrmw add ptr %count.at, i32 1 monotonic
  %leads = icmp eq i32 %ticket, 0
  br i1 %leads, label %lead, label %look
lead:
  %status = call i32 @drive(ptr %engine)
  %status.at = getelementptr %Run, ptr %run, i32 0, i32 3
  store i32 %status, ptr %status.at
  store atomic i32 1, ptr %over.at release, align 4
  br label %done
look:
  %over = load atomic i32, ptr %over.at acquire, align 4
  %is.on = icmp eq i32 %over, 0
  %has.place = icmp ult i32 %ticket, $max_threads
  %helps = and i1 %is.on, %has.place
  br i1 %helps, label %help, label %done
help:
  %mailbox = call ptr @mailbox_of(ptr %engine)
  %me = zext i32 %ticket to i64
  call void @serve(ptr %mailbox, i64 %me, i64 128)
  br label %look
done:
  ret void
}

define internal i32 @drive_in_parallel(ptr %engine, i32 %threads, ptr %parallel) #1 {
  %run = alloca %Run
  ; The status stays so if the parallel function never calls the job.
  store %Run { ptr null, i32 0, i32 0, i32 $ERROR_ARGUMENT }, ptr %run
  store ptr %engine, ptr %run
  %pool = call ptr @setting(ptr %engine, i32 2)
  call void %parallel(ptr %pool, i32 %threads, ptr @job, ptr %run)
  %status.at = getelementptr %Run, ptr %run, i32 0, i32 3
  %status = load i32, ptr %status.at
  ret i32 %status
}

; The engine's own pool

; 0 the monitor, on which workers sleep    1 the mailbox          2 the process that started the workers
; 3 their floating-point mode              4 whether they must end, which the monitor guards
; 5 the workers that have taken an id      6 the workers started  7 their handles
%Pool = type { %Monitor, ptr, i32, i32, i32, i32, i32, [$max_threads x ptr] }

define internal ptr @pool_slot(ptr %engine) alwaysinline {
  %pool.at = getelementptr %Settings, ptr %engine, i32 0, i32 5
  ret ptr %pool.at
}

; A worker sleeps until a run wants it. After the run it spins briefly, since the next often follows at once.
define internal ptr @worker(ptr %pool) #1 {
entry:
  %mailbox.at = getelementptr %Pool, ptr %pool, i32 0, i32 1
  %mailbox = load ptr, ptr %mailbox.at
  %mode.at = getelementptr %Pool, ptr %pool, i32 0, i32 3
  %mode = load i32, ptr %mode.at
  call void @set_float_mode(i32 %mode)
  %ending.at = getelementptr %Pool, ptr %pool, i32 0, i32 4
  %named.at = getelementptr %Pool, ptr %pool, i32 0, i32 5
  %earlier = atomicrmw add ptr %named.at, i32 1 monotonic
  %wide = zext i32 %earlier to i64
  %id = add i64 %wide, 1
  %wanted.at = call ptr @thread_slot(ptr %mailbox, i64 %id, i64 80)
  call void @lock(ptr %pool)
  br label %look
look:
  %ending = load i32, ptr %ending.at
  %ends = icmp ne i32 %ending, 0
  br i1 %ends, label %done, label %ask
ask:
  %wanted = load atomic i64, ptr %wanted.at monotonic, align 8
  %is.wanted = icmp ne i64 %wanted, 0
  br i1 %is.wanted, label %help, label %sleep
sleep:
  call void @await_signal(ptr %pool)
  br label %look
help:
  call void @unlock(ptr %pool)
  call void @serve(ptr %mailbox, i64 %id, i64 $max_spins)
  call void @lock(ptr %pool)
  br label %look
done:
  call void @unlock(ptr %pool)
  ret ptr null
}

; The child of a fork has no workers to end, and must not touch a monitor on which they were waiting.
define internal void @end_pool(ptr %engine) #1 {
entry:
  %pool.at = call ptr @pool_slot(ptr %engine)
  %pool = load ptr, ptr %pool.at
  %exists = icmp ne ptr %pool, null
  br i1 %exists, label %check, label %done
check:
  %is.ours = call i1 @started_here(ptr %pool)
  br i1 %is.ours, label %tell, label %release
tell:
  %ending.at = getelementptr %Pool, ptr %pool, i32 0, i32 4
  call void @lock(ptr %pool)
  store i32 1, ptr %ending.at
  call void @unlock(ptr %pool)
  call void @signal_all(ptr %pool)
  %started.at = getelementptr %Pool, ptr %pool, i32 0, i32 6
  %started = load i32, ptr %started.at
  br label %look
look:
  %number = phi i32 [0, %tell], [%number.next, %join]
  %more = icmp ult i32 %number, %started
  br i1 %more, label %join, label %joined
join:
  %handle.at = getelementptr %Pool, ptr %pool, i32 0, i32 7, i32 %number
  %handle = load ptr, ptr %handle.at
  call void @join_thread(ptr %handle)
  %number.next = add i32 %number, 1
  br label %look
joined:
  call void @destroy_monitor(ptr %pool)
  br label %release
release:
  ; A fork may have caught a worker counted as inside a launch.
  %mailbox = call ptr @mailbox_of(ptr %engine)
  call void @set(ptr %mailbox, i32 16, i64 0)
  call void @free(ptr %pool)
  store ptr null, ptr %pool.at
  br label %done
done:
  ret void
}

define internal i1 @started_here(ptr %pool) #1 {
  %owner.at = getelementptr %Pool, ptr %pool, i32 0, i32 2
  %owner = load i32, ptr %owner.at
  %process = call i32 @process_id()
  %same = icmp eq i32 %owner, %process
  ret i1 %same
}

; Replaces the pool by one of `threads` - 1 workers. After an error there is none.
define internal i32 @start_pool(ptr %engine, i32 %threads) #1 {
entry:
  call void @end_pool(ptr %engine)
  %pool = call ptr @calloc(ptr inttoptr (i32 1 to ptr), ptr getelementptr (%Pool, ptr null, i32 1))
  %got = icmp ne ptr %pool, null
  br i1 %got, label %prepare, label %fail
prepare:
  %prepared = call i1 @create_monitor(ptr %pool)
  br i1 %prepared, label %fill, label %fail
fill:
  %mailbox = call ptr @mailbox_of(ptr %engine)
  %mailbox.at = getelementptr %Pool, ptr %pool, i32 0, i32 1
  store ptr %mailbox, ptr %mailbox.at
  %process = call i32 @process_id()
  %owner.at = getelementptr %Pool, ptr %pool, i32 0, i32 2
  store i32 %process, ptr %owner.at
  %mode = call i32 @float_mode()
  %mode.at = getelementptr %Pool, ptr %pool, i32 0, i32 3
  store i32 %mode, ptr %mode.at
  %started.at = getelementptr %Pool, ptr %pool, i32 0, i32 6
  %pool.at = call ptr @pool_slot(ptr %engine)
  store ptr %pool, ptr %pool.at
  br label %look
look:
  %started = phi i32 [0, %fill], [%with.caller, %start]
  store i32 %started, ptr %started.at
  %with.caller = add i32 %started, 1
  %more = icmp ult i32 %with.caller, %threads
  br i1 %more, label %start, label %done
start:
  %handle.at = getelementptr %Pool, ptr %pool, i32 0, i32 7, i32 %started
  %runs = call i1 @start_thread(ptr %handle.at, ptr @worker, ptr %pool)
  br i1 %runs, label %look, label %undo
undo:
  call void @end_pool(ptr %engine)
  ret i32 $ERROR_THREADS
fail:
  %status = phi i32 [$ERROR_MEMORY, %entry], [$ERROR_THREADS, %prepare]
  call void @free(ptr %pool)
  ret i32 %status
done:
  ret i32 $OK
}

; New workers start after a fork, and when the caller's rounding or flushing has changed, so that all threads agree.
define internal i32 @refresh_pool(ptr %engine, i32 %threads) #1 {
entry:
  %pool.at = call ptr @pool_slot(ptr %engine)
  %pool = load ptr, ptr %pool.at
  %exists = icmp ne ptr %pool, null
  br i1 %exists, label %check, label %start
check:
  %is.ours = call i1 @started_here(ptr %pool)
  %mode.at = getelementptr %Pool, ptr %pool, i32 0, i32 3
  %mode = load i32, ptr %mode.at
  %mode.now = call i32 @float_mode()
  %agrees = icmp eq i32 %mode, %mode.now
  %serves = and i1 %is.ours, %agrees
  br i1 %serves, label %done, label %start
start:
  %status = call i32 @start_pool(ptr %engine, i32 %threads)
  ret i32 %status
done:
  ret i32 $OK
}

; The caller runs the plan. It does not wait for a worker to wake: it steals the tasks of any that is late.
define internal i32 @drive_with_pool(ptr %engine, i32 %threads) #1 {
entry:
  %refreshed = call i32 @refresh_pool(ptr %engine, i32 %threads)
  %is.ready = icmp eq i32 %refreshed, $OK
  br i1 %is.ready, label %wake, label %fail
wake:
  %pool.at = call ptr @pool_slot(ptr %engine)
  %pool = load ptr, ptr %pool.at
  %mailbox = call ptr @mailbox_of(ptr %engine)
  %wide = zext i32 %threads to i64
  call void @lock(ptr %pool)
  call void @request_threads(ptr %mailbox, i64 %wide, i64 1)
  call void @unlock(ptr %pool)
  call void @signal_all(ptr %pool)
  %status = call i32 @drive(ptr %engine)
  call void @request_threads(ptr %mailbox, i64 %wide, i64 -1)
  ret i32 %status
fail:
  %text = call ptr @${name}_status_text(i32 %refreshed)
  call void @write_message(ptr %engine, ptr %text, i64 0, i64 0)
  ret i32 %refreshed
}

; The choice between them

define i32 @${name}_set_threads(ptr %engine, i32 %threads, ptr %parallel, ptr %pool) #1 {
entry:
  %exists = icmp ne ptr %engine, null
  %others = sub i32 %threads, 1
  %in.range = icmp ult i32 %others, $max_threads
  %fine = and i1 %exists, %in.range
  br i1 %fine, label %choose, label %fail
choose:
  call void @end_pool(ptr %engine)
  %has.no.function = icmp eq ptr %parallel, null
  %has.others = icmp ne i32 %others, 0
  %needs.pool = and i1 %has.no.function, %has.others
  br i1 %needs.pool, label %start, label %keep
start:
  %started = call i32 @start_pool(ptr %engine, i32 %threads)
  br label %keep
keep:
  %status = phi i32 [$OK, %choose], [%started, %start]
  %succeeded = icmp eq i32 %status, $OK
  %count = select i1 %succeeded, i32 %threads, i32 1
  %wide = zext i32 %count to i64
  %registers = call ptr @registers_of(ptr %engine)
  call void @set(ptr %registers, i32 $THREADS, i64 %wide)
  call void @set_settings(ptr %engine, i32 1, ptr %parallel, ptr %pool)
  ret i32 %status
fail:
  ret i32 $ERROR_ARGUMENT
}

define internal i32 @drive_on_threads(ptr %engine) #1 {
entry:
  %registers = call ptr @registers_of(ptr %engine)
  %wide = call i64 @get(ptr %registers, i32 $THREADS)
  %threads = trunc i64 %wide to i32
  %is.alone = icmp eq i32 %threads, 1
  br i1 %is.alone, label %alone, label %together
alone:
  %status = call i32 @drive(ptr %engine)
  ret i32 %status
together:
  %parallel = call ptr @setting(ptr %engine, i32 1)
  %has.function = icmp ne ptr %parallel, null
  br i1 %has.function, label %borrowed, label %own
borrowed:
  %status.borrowed = call i32 @drive_in_parallel(ptr %engine, i32 %threads, ptr %parallel)
  ret i32 %status.borrowed
own:
  %status.own = call i32 @drive_with_pool(ptr %engine, i32 %threads)
  ret i32 %status.own
}
