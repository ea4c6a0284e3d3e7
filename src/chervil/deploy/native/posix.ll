; What threads.ll needs from the system, on POSIX threads. A pthread_t has a pointer's width everywhere.
; system.py declares the pthread functions, and writes @has_pthreads.

; A pthread_mutex_t and a pthread_cond_t. No system's takes more than 64 bytes.
%Monitor = type { [16 x i64], [16 x i64] }

@yield_function = private constant ptr @sched_yield
@sleep_function = private constant ptr @usleep

define internal ptr @condition_of(ptr %monitor) alwaysinline {
  %condition = getelementptr %Monitor, ptr %monitor, i32 0, i32 1
  ret ptr %condition
}

define internal i1 @create_monitor(ptr %monitor) #1 {
entry:
  %is.linked = call i1 @has_pthreads()
  br i1 %is.linked, label %first, label %fail
first:
  %mutex.error = call i32 @pthread_mutex_init(ptr %monitor, ptr null)
  %has.mutex = icmp eq i32 %mutex.error, 0
  br i1 %has.mutex, label %second, label %fail
second:
  %condition = call ptr @condition_of(ptr %monitor)
  %condition.error = call i32 @pthread_cond_init(ptr %condition, ptr null)
  %has.condition = icmp eq i32 %condition.error, 0
  br i1 %has.condition, label %done, label %undo
undo:
  call i32 @pthread_mutex_destroy(ptr %monitor)
  br label %fail
fail:
  ret i1 false
done:
  ret i1 true
}

define internal void @destroy_monitor(ptr %monitor) #1 {
  %condition = call ptr @condition_of(ptr %monitor)
  call i32 @pthread_cond_destroy(ptr %condition)
  call i32 @pthread_mutex_destroy(ptr %monitor)
  ret void
}

define internal void @lock(ptr %monitor) #1 {
  call i32 @pthread_mutex_lock(ptr %monitor)
  ret void
}

define internal void @unlock(ptr %monitor) #1 {
  call i32 @pthread_mutex_unlock(ptr %monitor)
  ret void
}

define internal void @await_signal(ptr %monitor) #1 {
  %condition = call ptr @condition_of(ptr %monitor)
  call i32 @pthread_cond_wait(ptr %condition, ptr %monitor)
  ret void
}

define internal void @signal_all(ptr %monitor) #1 {
  %condition = call ptr @condition_of(ptr %monitor)
  call i32 @pthread_cond_broadcast(ptr %condition)
  ret void
}

define internal i1 @start_thread(ptr %handle.at, ptr %function, ptr %argument) #1 {
  %error = call i32 @pthread_create(ptr %handle.at, ptr null, ptr %function, ptr %argument)
  %runs = icmp eq i32 %error, 0
  ret i1 %runs
}

define internal void @join_thread(ptr %handle) #1 {
  call i32 @pthread_join(ptr %handle, ptr null)
  ret void
}

define internal i32 @process_id() #1 {
  %id = call i32 @getpid()
  ret i32 %id
}

declare i32 @sched_yield() nounwind
declare i32 @usleep(i32) nounwind
declare i32 @getpid() nounwind
