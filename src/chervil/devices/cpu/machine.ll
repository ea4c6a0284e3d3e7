; The native side of a run: the interpreter of a plan's instructions, and the thread pool's loops.
; program.py writes the instructions; pool.py owns the mailbox. $pause is the processor's hint for a spin loop.

%Instruction = type { i64, i64, i64, i64 }

; The 64-bit slots of the mailbox, where a run posts a launch for the pool's threads. Groups share no cache line.
;   0 the number of the open launch, or 0    1 kernel    2 arguments    3 threads    4 the last number
;   16 threads inside the launch             32 whether a run holds the mailbox
;   48 the yield function                    49 one that sleeps for so many microseconds, or that again
;   64 + 32i the next task of thread i's share, and its end      80 + 32i the runs that want thread i

define internal ptr @slot(ptr %base, i64 %position) alwaysinline {
  %address = getelementptr i64, ptr %base, i64 %position
  ret ptr %address
}

define internal ptr @thread_slot(ptr %mailbox, i64 %thread, i64 %offset) alwaysinline {
  %start = mul i64 %thread, 32
  %position = add i64 %start, %offset
  %address = call ptr @slot(ptr %mailbox, i64 %position)
  ret ptr %address
}

; One iteration of a spin loop. Now and then it yields the core to the thread that it may be waiting for. After a
; long wait it sleeps instead: that thread was probably preempted on another core, and only an idle core takes it over.
define internal void @spin(ptr %mailbox, i64 %turn) {
  $pause
  %phase = and i64 %turn, 127
  %due = icmp eq i64 %phase, 127
  br i1 %due, label %offer, label %done
offer:
  %is.long = icmp ugt i64 %turn, 8192
  %position = select i1 %is.long, i64 49, i64 48
  %slot = call ptr @slot(ptr %mailbox, i64 %position)
  %yield = load ptr, ptr %slot
  call i32 %yield(i32 50)
  br label %done
done:
  ret void
}

; Runs this thread's share of the open launch, then steals what is left of the others'.
define internal void @take_tasks(ptr %mailbox, i64 %id) {
entry:
  %kernel.at = call ptr @slot(ptr %mailbox, i64 1)
  %kernel = load ptr, ptr %kernel.at
  %arguments.at = call ptr @slot(ptr %mailbox, i64 2)
  %arguments = load ptr, ptr %arguments.at
  %active.at = call ptr @slot(ptr %mailbox, i64 3)
  %active = load i64, ptr %active.at
  %invited = icmp ult i64 %id, %active
  br i1 %invited, label %share, label %done
share:
  %step = phi i64 [0, %entry], [%step.next, %exhausted]
  %sum = add i64 %id, %step
  %owner = urem i64 %sum, %active
  %next.at = call ptr @thread_slot(ptr %mailbox, i64 %owner, i64 64)
  %end.at = call ptr @thread_slot(ptr %mailbox, i64 %owner, i64 65)
  %end = load i64, ptr %end.at
  br label %peek
peek:
  %seen = load atomic i64, ptr %next.at monotonic, align 8
  %some = icmp slt i64 %seen, %end
  br i1 %some, label %claim, label %exhausted
claim:
  %task = atomicrmw add ptr %next.at, i64 1 monotonic
  %mine = icmp slt i64 %task, %end
  br i1 %mine, label %run, label %exhausted
run:
  call void %kernel(ptr %arguments, i64 %task, i64 %id)
  br label %peek
exhausted:
  %step.next = add i64 %step, 1
  %more = icmp ult i64 %step.next, %active
  br i1 %more, label %share, label %done
done:
  ret void
}

; A pool thread's loop. It returns, so that its thread can sleep, soon after no run wants it.
define void @serve(ptr %mailbox, i64 %id, i64 %max.spins) {
entry:
  %inside.at = call ptr @slot(ptr %mailbox, i64 16)
  %wanted.at = call ptr @thread_slot(ptr %mailbox, i64 %id, i64 80)
  br label %look
look:
  %served = phi i64 [0, %entry], [%open, %leave], [%served, %wait]
  %idle = phi i64 [0, %entry], [0, %leave], [%idle.next, %wait]
  %unwanted = phi i64 [0, %entry], [0, %leave], [%unwanted.next, %wait]
  %open = load atomic i64, ptr %mailbox acquire, align 8
  %wanted = load atomic i64, ptr %wanted.at monotonic, align 8
  %is.wanted = icmp ne i64 %wanted, 0
  %is.new = icmp ugt i64 %open, %served
  %joins = and i1 %is.new, %is.wanted
  br i1 %joins, label %enter, label %wait
enter:
  ; The launch may have closed meanwhile. Either this sees that, or the run sees this thread and waits.
  atomicrmw add ptr %inside.at, i64 1 seq_cst
  %still = load atomic i64, ptr %mailbox seq_cst, align 8
  %same = icmp eq i64 %still, %open
  br i1 %same, label %work, label %leave
work:
  call void @take_tasks(ptr %mailbox, i64 %id)
  br label %leave
leave:
  atomicrmw sub ptr %inside.at, i64 1 seq_cst
  br label %look
wait:
  call void @spin(ptr %mailbox, i64 %idle)
  %idle.next = add i64 %idle, 1
  %counted = add i64 %unwanted, 1
  %unwanted.next = select i1 %is.wanted, i64 0, i64 %counted
  %timed.out = icmp ugt i64 %unwanted.next, %max.spins
  br i1 %timed.out, label %done, label %look
done:
  ret void
}

define internal void @launch(ptr %mailbox, i64 %threads, ptr %kernel, ptr %arguments, i64 %tasks) {
entry:
  %fewer = icmp slt i64 %tasks, %threads
  %active = select i1 %fewer, i64 %tasks, i64 %threads
  %parallel = icmp sgt i64 %active, 1
  br i1 %parallel, label %ask, label %alone
ask:
  %held.at = call ptr @slot(ptr %mailbox, i64 32)
  %held = atomicrmw xchg ptr %held.at, i64 1 acquire
  %free = icmp eq i64 %held, 0
  br i1 %free, label %deal, label %alone
alone:
  %task = phi i64 [0, %entry], [0, %ask], [%task.next, %one]
  %more = icmp slt i64 %task, %tasks
  br i1 %more, label %one, label %done
one:
  call void %kernel(ptr %arguments, i64 %task, i64 0)
  %task.next = add i64 %task, 1
  br label %alone
deal:
  %thread = phi i64 [0, %ask], [%thread.next, %deal]
  %start = phi i64 [0, %ask], [%end, %deal]
  %thread.next = add i64 %thread, 1
  %scaled = mul i64 %tasks, %thread.next
  %end = udiv i64 %scaled, %active
  %next.at = call ptr @thread_slot(ptr %mailbox, i64 %thread, i64 64)
  store i64 %start, ptr %next.at
  %end.at = call ptr @thread_slot(ptr %mailbox, i64 %thread, i64 65)
  store i64 %end, ptr %end.at
  %dealt = icmp eq i64 %thread.next, %active
  br i1 %dealt, label %post, label %deal
post:
  %kernel.at = call ptr @slot(ptr %mailbox, i64 1)
  store ptr %kernel, ptr %kernel.at
  %arguments.at = call ptr @slot(ptr %mailbox, i64 2)
  store ptr %arguments, ptr %arguments.at
  %active.at = call ptr @slot(ptr %mailbox, i64 3)
  store i64 %active, ptr %active.at
  %last.at = call ptr @slot(ptr %mailbox, i64 4)
  %last = load i64, ptr %last.at
  %number = add i64 %last, 1
  store i64 %number, ptr %last.at
  store atomic i64 %number, ptr %mailbox release, align 8
  call void @take_tasks(ptr %mailbox, i64 0)
  store atomic i64 0, ptr %mailbox seq_cst, align 8
  %inside.at = call ptr @slot(ptr %mailbox, i64 16)
  br label %drain
drain:
  %turn = phi i64 [0, %post], [%turn.next, %wait]
  %inside = load atomic i64, ptr %inside.at seq_cst, align 8
  %empty = icmp eq i64 %inside, 0
  br i1 %empty, label %release, label %wait
wait:
  call void @spin(ptr %mailbox, i64 %turn)
  %turn.next = add i64 %turn, 1
  br label %drain
release:
  store atomic i64 0, ptr %held.at release, align 8
  br label %done
done:
  ret void
}

define internal void @request_threads(ptr %mailbox, i64 %threads, i64 %change) {
entry:
  br label %test
test:
  %thread = phi i64 [1, %entry], [%thread.next, %mark]
  %more = icmp slt i64 %thread, %threads
  br i1 %more, label %mark, label %done
mark:
  %wanted.at = call ptr @thread_slot(ptr %mailbox, i64 %thread, i64 80)
  atomicrmw add ptr %wanted.at, i64 %change monotonic
  %thread.next = add i64 %thread, 1
  br label %test
done:
  ret void
}

; Runs instructions until one needs the host, and returns its position. Registers 0 to 3 hold the instructions'
; address, the mailbox's, the number of threads, and whether to return after each launch.
define i64 @execute(ptr %registers, i64 %first) {
entry:
  %code = load ptr, ptr %registers
  %mailbox.at = call ptr @slot(ptr %registers, i64 1)
  %mailbox = load ptr, ptr %mailbox.at
  %threads.at = call ptr @slot(ptr %registers, i64 2)
  %threads = load i64, ptr %threads.at
  %stepping.at = call ptr @slot(ptr %registers, i64 3)
  %stepping = load i64, ptr %stepping.at
  call void @request_threads(ptr %mailbox, i64 %threads, i64 1)
  br label %fetch
fetch:
  %position = phi i64 [%first, %entry], [%following, %write], [%following, %start], [%following, %copy], [%chosen, %jump]
  %following = add i64 %position, 1
  %instruction.at = getelementptr %Instruction, ptr %code, i64 %position
  %instruction = load %Instruction, ptr %instruction.at
  %opcode = extractvalue %Instruction %instruction, 0
  %target = extractvalue %Instruction %instruction, 1
  %a.number = extractvalue %Instruction %instruction, 2
  %b.number = extractvalue %Instruction %instruction, 3
  %target.at = call ptr @slot(ptr %registers, i64 %target)
  %a.at = call ptr @slot(ptr %registers, i64 %a.number)
  %b.at = call ptr @slot(ptr %registers, i64 %b.number)
  %a = load i64, ptr %a.at
  %b = load i64, ptr %b.at
  %a.is.lower = icmp sle i64 %a, %b
  switch i64 %opcode, label %stop [
    i64 1, label %add
    i64 2, label %multiply
    i64 3, label %divide
    i64 4, label %min
    i64 5, label %max
    i64 6, label %broadcast
    i64 7, label %read.int64
    i64 8, label %read.flag
    i64 9, label %jump
    i64 10, label %copy
    i64 11, label %start
  ]
add:
  %sum = call { i64, i1 } @llvm.sadd.with.overflow.i64(i64 %a, i64 %b)
  br label %checked
multiply:
  %product = call { i64, i1 } @llvm.smul.with.overflow.i64(i64 %a, i64 %b)
  br label %checked
checked:
  %pair = phi { i64, i1 } [%sum, %add], [%product, %multiply]
  %exact = extractvalue { i64, i1 } %pair, 0
  %overflow = extractvalue { i64, i1 } %pair, 1
  br i1 %overflow, label %stop, label %write
divide:
  ; The hardware traps on 0, and may on -1. For both, the quotient is the product.
  %shifted = add i64 %b, 1
  %traps = icmp ult i64 %shifted, 2
  br i1 %traps, label %multiply, label %floor
floor:
  %truncated = sdiv i64 %a, %b
  %rest = srem i64 %a, %b
  %signs = xor i64 %rest, %b
  %differ = icmp slt i64 %signs, 0
  %inexact = icmp ne i64 %rest, 0
  %lower = and i1 %differ, %inexact
  %correction = zext i1 %lower to i64
  %quotient = sub i64 %truncated, %correction
  br label %write
min:
  %minimum = select i1 %a.is.lower, i64 %a, i64 %b
  br label %write
max:
  %maximum = select i1 %a.is.lower, i64 %b, i64 %a
  br label %write
broadcast:
  %is.one = icmp eq i64 %a, 1
  %met = select i1 %is.one, i64 %b, i64 %a
  br label %write
read.int64:
  %int64.at = inttoptr i64 %a to ptr
  %int64 = load i64, ptr %int64.at
  br label %write
read.flag:
  %flag.at = inttoptr i64 %a to ptr
  %byte = load i8, ptr %flag.at
  %flag = zext i8 %byte to i64
  br label %write
write:
  %result = phi i64 [%exact, %checked], [%quotient, %floor], [%minimum, %min], [%maximum, %max], [%met, %broadcast],
                    [%int64, %read.int64], [%flag, %read.flag]
  store i64 %result, ptr %target.at
  br label %fetch
jump:
  %chosen = select i1 %a.is.lower, i64 %target, i64 %following
  br label %fetch
copy:
  %destination = load ptr, ptr %target.at
  %source = inttoptr i64 %a to ptr
  call void @llvm.memmove.p0.p0.i64(ptr %destination, ptr %source, i64 %b, i1 false)
  br label %fetch
start:
  %kernel = inttoptr i64 %a to ptr
  call void @launch(ptr %mailbox, i64 %threads, ptr %kernel, ptr %target.at, i64 %b)
  %pauses = icmp ne i64 %stepping, 0
  br i1 %pauses, label %stop, label %fetch
stop:
  call void @request_threads(ptr %mailbox, i64 %threads, i64 -1)
  ret i64 %position
}

declare { i64, i1 } @llvm.sadd.with.overflow.i64(i64, i64)
declare { i64, i1 } @llvm.smul.with.overflow.i64(i64, i64)
declare void @llvm.memmove.p0.p0.i64(ptr, ptr, i64, i1)
