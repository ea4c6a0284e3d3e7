; An engine and its runs. This does for an exported plan what devices/cpu/executable.py does in Python: it gives the
; interpreter of machine.ll its memory, and handles its events. tables.py writes what differs between plans.
; A size_t is declared as a pointer, which has its width everywhere.

; The settings, the threads' mailbox, the registers, and the last run's message.
%Engine = type { %Settings, [$mailbox_slots x i64], [$registers x i64], [$message_bytes x i8] }
; The weights if they are the engine's own, the parallel function and its pool, the stop function and its context,
; and the engine's own pool.
%Settings = type { ptr, ptr, ptr, ptr, ptr, ptr }
; A kind, three registers and a message. The kind is a status, or -1 to continue, or -2 to grow a block first, or -3 to
; do so without its contents. A block's registers are the bytes that it needs, its address and its capacity.
; With -4 the first register gets random bits, from the state in the second. The third is 1 if there is no seed.
%Event = type { i32, i32, i32, i32, ptr }

@no_status = private constant [15 x i8] c"unknown status\00"

; Registers

define internal ptr @registers_of(ptr %engine) alwaysinline {
  %registers = getelementptr %Engine, ptr %engine, i32 0, i32 2
  ret ptr %registers
}

define internal ptr @mailbox_of(ptr %engine) alwaysinline {
  %mailbox = getelementptr %Engine, ptr %engine, i32 0, i32 1
  ret ptr %mailbox
}

define internal i64 @get(ptr %registers, i32 %number) alwaysinline {
  %value.at = getelementptr i64, ptr %registers, i32 %number
  %value = load i64, ptr %value.at
  ret i64 %value
}

define internal void @set(ptr %registers, i32 %number, i64 %value) alwaysinline {
  %value.at = getelementptr i64, ptr %registers, i32 %number
  store i64 %value, ptr %value.at
  ret void
}

define internal ptr @get_address(ptr %registers, i32 %number) alwaysinline {
  %value = call i64 @get(ptr %registers, i32 %number)
  %address = inttoptr i64 %value to ptr
  ret ptr %address
}

define internal void @set_address(ptr %registers, i32 %number, ptr %address) alwaysinline {
  %value = ptrtoint ptr %address to i64
  call void @set(ptr %registers, i32 %number, i64 %value)
  ret void
}

define internal ptr @setting(ptr %engine, i32 %number) alwaysinline {
  %setting.at = getelementptr ptr, ptr %engine, i32 %number
  %setting = load ptr, ptr %setting.at
  ret ptr %setting
}

define internal void @set_settings(ptr %engine, i32 %number, ptr %function, ptr %context) alwaysinline {
  %function.at = getelementptr ptr, ptr %engine, i32 %number
  store ptr %function, ptr %function.at
  %context.at = getelementptr ptr, ptr %function.at, i32 1
  store ptr %context, ptr %context.at
  ret void
}

; Helpers of take_inputs and give_outputs

define internal void @take_data(ptr %registers, ptr %member, i32 %number, i32 %flag) #1 {
  %data = load ptr, ptr %member
  call void @set_address(ptr %registers, i32 %number, ptr %data)
  %is.given = icmp ne ptr %data, null
  %given = zext i1 %is.given to i64
  call void @set(ptr %registers, i32 %flag, i64 %given)
  ret void
}

define internal void @swap(ptr %registers, i32 %one, i32 %other) #1 {
  %first = call i64 @get(ptr %registers, i32 %one)
  %second = call i64 @get(ptr %registers, i32 %other)
  call void @set(ptr %registers, i32 %one, i64 %second)
  call void @set(ptr %registers, i32 %other, i64 %first)
  ret void
}

; Memory

; A block at a multiple of 64, or null. What malloc gave is kept just before it.
define internal ptr @new_block(i64 %bytes) #1 {
entry:
  %fits = icmp ule i64 %bytes, $max_bytes
  br i1 %fits, label %ask, label %fail
ask:
  %padded = add i64 %bytes, 64
  %size = inttoptr i64 %padded to ptr
  %raw = call ptr @malloc(ptr %size)
  %got = icmp ne ptr %raw, null
  br i1 %got, label %align, label %fail
align:
  %number = ptrtoint ptr %raw to i32
  %past = and i32 %number, 63
  %skip = sub i32 64, %past
  %block = getelementptr i8, ptr %raw, i32 %skip
  %raw.at = getelementptr ptr, ptr %block, i32 -1
  store ptr %raw, ptr %raw.at
  ret ptr %block
fail:
  ret ptr null
}

define internal void @free_block(ptr %block) #1 {
  %exists = icmp ne ptr %block, null
  br i1 %exists, label %release, label %done
release:
  %raw.at = getelementptr ptr, ptr %block, i32 -1
  %raw = load ptr, ptr %raw.at
  call void @free(ptr %raw)
  br label %done
done:
  ret void
}

; A block that keeps its contents grows by at least half, since a loop may grow it in every iteration.
define internal i1 @grow(ptr %registers, i32 %needed, i32 %address, i32 %capacity, i1 %keeps) #1 {
entry:
  %bytes = call i64 @get(ptr %registers, i32 %needed)
  %had = call i64 @get(ptr %registers, i32 %capacity)
  %had.block = call ptr @get_address(ptr %registers, i32 %address)
  %suffices = icmp sle i64 %bytes, %had
  br i1 %suffices, label %done, label %choose
choose:
  br i1 %keeps, label %ask, label %drop
drop:
  call void @free_block(ptr %had.block)
  call void @set(ptr %registers, i32 %address, i64 0)
  call void @set(ptr %registers, i32 %capacity, i64 0)
  br label %ask
ask:
  %kept = phi i64 [%had, %choose], [0, %drop]
  %old = phi ptr [%had.block, %choose], [null, %drop]
  %half = lshr i64 %kept, 1
  %ample = add i64 %kept, %half
  %size = call i64 @llvm.smax.i64(i64 %bytes, i64 %ample)
  %new = call ptr @new_block(i64 %size)
  %got = icmp ne ptr %new, null
  br i1 %got, label %move, label %fail
move:
  call void @llvm.memcpy.p0.p0.i64(ptr %new, ptr %old, i64 %kept, i1 false)
  call void @free_block(ptr %old)
  call void @set_address(ptr %registers, i32 %address, ptr %new)
  call void @set(ptr %registers, i32 %capacity, i64 %size)
  br label %done
done:
  ret i1 true
fail:
  ret i1 false
}

; Steps the state and gives 31 bits of its hash. Without a seed, the engine's address and the time make processes differ.
define internal void @draw(ptr %registers, i32 %result, i32 %number, i32 %is.unseeded) #1 {
  %clock = call i32 @clock()
  %time = zext i32 %clock to i64
  %place = ptrtoint ptr %registers to i64
  %high = shl i64 %place, 20
  %noise = add i64 %high, %time
  %share = zext i32 %is.unseeded to i64
  %added = mul i64 %noise, %share
  %old = call i64 @get(ptr %registers, i32 %number)
  %multiple = mul i64 %old, 6364136223846793005
  %stepped = add i64 %multiple, 1442695040888963407
  %state = add i64 %stepped, %added
  call void @set(ptr %registers, i32 %number, i64 %state)
  %hash = mul i64 %state, -7046029254386353131
  %bits = lshr i64 %hash, 33
  call void @set(ptr %registers, i32 %result, i64 %bits)
  ret void
}

; Messages

; Writes a number in decimal, and returns its end.
define internal ptr @write_number(ptr %start, i64 %number) #1 {
entry:
  store i8 45, ptr %start
  %is.negative = icmp slt i64 %number, 0
  %sign = zext i1 %is.negative to i32
  %digits = getelementptr i8, ptr %start, i32 %sign
  %size = call i64 @llvm.abs.i64(i64 %number, i1 false)
  %end = call ptr @write_digits(ptr %digits, i64 %size)
  ret ptr %end
}

define internal ptr @write_digits(ptr %start, i64 %number) #1 {
entry:
  %tens = udiv i64 %number, 10
  %several = icmp ne i64 %tens, 0
  br i1 %several, label %leading, label %last
leading:
  %after = call ptr @write_digits(ptr %start, i64 %tens)
  br label %last
last:
  %place = phi ptr [%start, %entry], [%after, %leading]
  %units = urem i64 %number, 10
  %digit = trunc i64 %units to i8
  %character = add i8 %digit, 48
  store i8 %character, ptr %place
  %end = getelementptr i8, ptr %place, i32 1
  ret ptr %end
}

; Copies a text to the engine's message, with `a` for the byte 1 and `b` for the byte 2.
define internal void @write_message(ptr %engine, ptr %text, i64 %a, i64 %b) #1 {
entry:
  %message = getelementptr %Engine, ptr %engine, i32 0, i32 3
  br label %look
look:
  %from = phi ptr [%text, %entry], [%from.next, %plain], [%from.next, %number]
  %to = phi ptr [%message, %entry], [%to.next, %plain], [%end, %number]
  %character = load i8, ptr %from
  store i8 %character, ptr %to
  %from.next = getelementptr i8, ptr %from, i32 1
  switch i8 %character, label %plain [ i8 0, label %done  i8 1, label %number  i8 2, label %number ]
plain:
  %to.next = getelementptr i8, ptr %to, i32 1
  br label %look
number:
  %is.a = icmp eq i8 %character, 1
  %value = select i1 %is.a, i64 %a, i64 %b
  %end = call ptr @write_number(ptr %to, i64 %value)
  br label %look
done:
  ret void
}

define ptr @${name}_error(ptr %engine) #1 {
  %exists = icmp ne ptr %engine, null
  %message = getelementptr %Engine, ptr %engine, i32 0, i32 3
  %text = select i1 %exists, ptr %message, ptr @status.$ERROR_ARGUMENT
  ret ptr %text
}

define ptr @${name}_status_text(i32 %status) #1 {
  %is.known = icmp ult i32 %status, $status_count
  br i1 %is.known, label %known, label %unknown
known:
  %text.at = getelementptr ptr, ptr @status_texts, i32 %status
  %text = load ptr, ptr %text.at
  ret ptr %text
unknown:
  ret ptr @no_status
}

; Running

define i32 @${name}_set_stop(ptr %engine, ptr %stop, ptr %context) #1 {
  %exists = icmp ne ptr %engine, null
  br i1 %exists, label %keep, label %fail
keep:
  %registers = call ptr @registers_of(ptr %engine)
  %is.on = icmp ne ptr %stop, null
  %stepping = zext i1 %is.on to i64
  call void @set(ptr %registers, i32 $STEPPING, i64 %stepping)
  call void @set_settings(ptr %engine, i32 3, ptr %stop, ptr %context)
  ret i32 $OK
fail:
  ret i32 $ERROR_ARGUMENT
}

; The event of the instruction at which the interpreter stopped. Event 0 continues, and event 1 is an overflow.
define internal ptr @event_at(ptr %registers, i64 %position) #1 {
  %instruction = getelementptr [4 x i64], ptr @code, i64 %position
  %operation = call i64 @get(ptr %instruction, i32 0)
  %first = call i64 @get(ptr %instruction, i32 1)
  %site = call i64 @get(ptr %registers, i32 $FAULT)
  %later = call i64 @llvm.usub.sat.i64(i64 %site, i64 1)
  %own = add i64 %first, %later
  %is.stop = icmp eq i64 %operation, $STOP
  %is.overflow = icmp ne i64 %operation, $LAUNCH
  %other = zext i1 %is.overflow to i64
  %number = select i1 %is.stop, i64 %own, i64 %other
  %event = getelementptr %Event, ptr @events, i64 %number
  ret ptr %event
}

; Runs the setup and the steps, and leaves the message. Event 2 is a stop that the caller asked for.
define internal i32 @drive(ptr %engine) #1 {
entry:
  %registers = call ptr @registers_of(ptr %engine)
  call void @set(ptr %registers, i32 $FAULT, i64 0)
  %stop = call ptr @setting(ptr %engine, i32 3)
  %context = call ptr @setting(ptr %engine, i32 4)
  %may.stop = icmp ne ptr %stop, null
  %stopped = getelementptr %Event, ptr @events, i32 2
  br label %resume
resume:
  %from = phi i64 [0, %entry], [%next, %grow], [%next, %draw], [%next, %poll], [%next, %ask]
  %position = call i64 @execute(ptr %registers, i64 %from)
  %next = add i64 %position, 1
  %event.at = call ptr @event_at(ptr %registers, i64 %position)
  %event = load %Event, ptr %event.at
  %kind = extractvalue %Event %event, 0
  %first = extractvalue %Event %event, 1
  %second = extractvalue %Event %event, 2
  %third = extractvalue %Event %event, 3
  switch i32 %kind, label %finish [ i32 -1, label %poll  i32 -2, label %grow  i32 -3, label %grow  i32 -4, label %draw ]
draw:
  call void @draw(ptr %registers, i32 %first, i32 %second, i32 %third)
  br label %resume
grow:
  %keeps = icmp eq i32 %kind, -2
  %grew = call i1 @grow(ptr %registers, i32 %first, i32 %second, i32 %third, i1 %keeps)
  br i1 %grew, label %resume, label %finish
poll:
  br i1 %may.stop, label %ask, label %resume
ask:
  %answer = call i32 %stop(ptr %context)
  %goes.on = icmp eq i32 %answer, 0
  br i1 %goes.on, label %resume, label %finish
finish:
  %status = phi i32 [%kind, %resume], [$ERROR_MEMORY, %grow], [$ERROR_STOPPED, %ask]
  %last.at = phi ptr [%event.at, %resume], [%event.at, %grow], [%stopped, %ask]
  %last = load %Event, ptr %last.at
  %a.number = extractvalue %Event %last, 1
  %b.number = extractvalue %Event %last, 2
  %text = extractvalue %Event %last, 4
  %a = call i64 @get(ptr %registers, i32 %a.number)
  %b = call i64 @get(ptr %registers, i32 %b.number)
  call void @write_message(ptr %engine, ptr %text, i64 %a, i64 %b)
  ret i32 %status
}

define i32 @${name}_run(ptr %engine, ptr %inputs, ptr %outputs) #1 {
entry:
  %exists = icmp ne ptr %engine, null
  br i1 %exists, label %check, label %fail
check:
  call void @write_message(ptr %engine, ptr @status.$ERROR_ARGUMENT, i64 0, i64 0)
  %has.inputs = icmp ne ptr %inputs, null
  %has.outputs = icmp ne ptr %outputs, null
  %has.both = and i1 %has.inputs, %has.outputs
  br i1 %has.both, label %start, label %fail
start:
  %registers = call ptr @registers_of(ptr %engine)
  call void @take_inputs(ptr %registers, ptr %inputs)
  %status = call i32 @drive_on_threads(ptr %engine)
  %succeeded = icmp eq i32 %status, $OK
  br i1 %succeeded, label %give, label %done
give:
  call void @give_outputs(ptr %registers, ptr %outputs)
  br label %done
done:
  ret i32 %status
fail:
  ret i32 $ERROR_ARGUMENT
}

declare ptr @malloc(ptr) nounwind
declare ptr @calloc(ptr, ptr) nounwind
declare void @free(ptr) nounwind
declare i32 @clock() nounwind
