; What threads.ll needs from the system, on Windows. All of it is in kernel32, which MSVC and MinGW link by default.

; An SRWLOCK and a CONDITION_VARIABLE. Zeros initialise them, and they hold no resources.
%Monitor = type { ptr, ptr }

@yield_function = private constant ptr @SwitchToThread
; The shortest Sleep can take 16 ms.
@sleep_function = private constant ptr @SwitchToThread

define internal ptr @condition_of(ptr %monitor) alwaysinline {
  %condition = getelementptr %Monitor, ptr %monitor, i32 0, i32 1
  ret ptr %condition
}

define internal i1 @create_monitor(ptr %monitor) #1 {
  ret i1 true
}

define internal void @destroy_monitor(ptr %monitor) #1 {
  ret void
}

define internal void @lock(ptr %monitor) #1 {
  call void @AcquireSRWLockExclusive(ptr %monitor)
  ret void
}

define internal void @unlock(ptr %monitor) #1 {
  call void @ReleaseSRWLockExclusive(ptr %monitor)
  ret void
}

; A timeout of -1 is INFINITE.
define internal void @await_signal(ptr %monitor) #1 {
  %condition = call ptr @condition_of(ptr %monitor)
  call i32 @SleepConditionVariableSRW(ptr %condition, ptr %monitor, i32 -1, i32 0)
  ret void
}

define internal void @signal_all(ptr %monitor) #1 {
  %condition = call ptr @condition_of(ptr %monitor)
  call void @WakeAllConditionVariable(ptr %condition)
  ret void
}

define internal i1 @start_thread(ptr %handle.at, ptr %function, ptr %argument) #1 {
  %handle = call ptr @CreateThread(ptr null, i64 0, ptr %function, ptr %argument, i32 0, ptr null)
  store ptr %handle, ptr %handle.at
  %runs = icmp ne ptr %handle, null
  ret i1 %runs
}

define internal void @join_thread(ptr %handle) #1 {
  call i32 @WaitForSingleObject(ptr %handle, i32 -1)
  call i32 @CloseHandle(ptr %handle)
  ret void
}

; Windows has no fork.
define internal i32 @process_id() #1 {
  ret i32 0
}

declare i32 @SwitchToThread() nounwind
declare void @AcquireSRWLockExclusive(ptr) nounwind
declare void @ReleaseSRWLockExclusive(ptr) nounwind
declare i32 @SleepConditionVariableSRW(ptr, ptr, i32, i32) nounwind
declare void @WakeAllConditionVariable(ptr) nounwind
declare ptr @CreateThread(ptr, i64, ptr, ptr, i32, ptr) nounwind
declare i32 @WaitForSingleObject(ptr, i32) nounwind
declare i32 @CloseHandle(ptr) nounwind
