; The functions of header.h. They do for an exported plan what devices/cpu/executable.py does in Python: give the
; interpreter of machine.ll its memory, and handle its events. tables.py writes what differs between plans.
; A size_t is declared as a pointer, which has its width everywhere.

; The thread pool's mailbox, the registers, and the last run's message come after the caller's settings.
%Engine = type { %Settings, [$mailbox_slots x i64], [$registers x i64], [$message_bytes x i8] }
; The weights if they are the engine's own, the parallel function and its pool, the stop function and its context.
%Settings = type { ptr, ptr, ptr, ptr, ptr }
; One run on several threads: the engine, the threads that have arrived, whether it is over, and its status.
%Run = type { ptr, i32, i32, i32 }
; A register, and the address that it gets: a fixed one, or else this offset into the weights. -1 ends the table.
%Link = type { i32, ptr, i64 }
; A kind, three registers and a message. The kind is a status, or -1 to continue, or -2 to grow a block first, or -3 to
; do so without its contents. A block's registers are the bytes that it needs, its address and its capacity.
; With -4 the first register gets random bits, from the state in the second. The third is 1 if there is no seed.
%Event = type { i32, i32, i32, i32, ptr }

@read_binary = private constant [3 x i8] c"rb\00"
@no_status = private constant [15 x i8] c"unknown status\00"
@checksum = private constant [2 x i64] [$checksum]

; Registers

define internal ptr @registers_of(ptr %engine) alwaysinline {
  %registers = getelementptr %Engine, ptr %engine, i32 0, i32 2
  ret ptr %registers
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
  %is.known = icmp ule i32 %status, $ERROR_STOPPED
  br i1 %is.known, label %known, label %unknown
known:
  %text.at = getelementptr ptr, ptr @status_texts, i32 %status
  %text = load ptr, ptr %text.at
  ret ptr %text
unknown:
  ret ptr @no_status
}

; Loading

; The header detects another export's weights, and the checksum of weights.py detects damage.
define internal i1 @weights_match(ptr %weights) #1 {
entry:
  %order = call i32 @memcmp(ptr %weights, ptr @weights_header, ptr inttoptr (i32 64 to ptr))
  %is.ours = icmp eq i32 %order, 0
  %end = getelementptr i8, ptr %weights, i64 $weights_bytes
  br i1 %is.ours, label %add, label %fail
add:
  %word.at = phi ptr [%weights, %entry], [%word.next, %add]
  %total = phi i64 [0, %entry], [%total.next, %add]
  %weighted = phi i64 [0, %entry], [%weighted.next, %add]
  %word = load i32, ptr %word.at
  %wide = zext i32 %word to i64
  %total.next = add i64 %total, %wide
  %weighted.next = add i64 %weighted, %total.next
  %word.next = getelementptr i32, ptr %word.at, i32 1
  %more = icmp ne ptr %word.next, %end
  br i1 %more, label %add, label %compare
compare:
  %total.wanted = call i64 @get(ptr @checksum, i32 0)
  %weighted.wanted = call i64 @get(ptr @checksum, i32 1)
  %total.same = icmp eq i64 %total.next, %total.wanted
  %weighted.same = icmp eq i64 %weighted.next, %weighted.wanted
  %same = and i1 %total.same, %weighted.same
  ret i1 %same
fail:
  ret i1 false
}

; What both ways of loading check first.
define internal i32 @check_before_loading(ptr %source, ptr %result) #1 {
  %has.result = icmp ne ptr %result, null
  br i1 %has.result, label %clear, label %fail
clear:
  store ptr null, ptr %result
  %has.source = icmp ne ptr %source, null
  br i1 %has.source, label %check, label %fail
check:
  %fits = call i1 @processor_fits()
  %status = select i1 %fits, i32 $OK, i32 $ERROR_PROCESSOR
  ret i32 %status
fail:
  ret i32 $ERROR_ARGUMENT
}

; `own` is the weights' block or null. The engine takes it, or else it is freed.
define internal i32 @new_engine(ptr %weights, ptr %own, ptr %result) #1 {
entry:
  %matches = call i1 @weights_match(ptr %weights)
  br i1 %matches, label %ask, label %fail
ask:
  %engine = call ptr @calloc(ptr inttoptr (i32 1 to ptr), ptr getelementptr (%Engine, ptr null, i32 1))
  %got = icmp ne ptr %engine, null
  br i1 %got, label %fill, label %fail
fill:
  store ptr %own, ptr %engine
  %mailbox = getelementptr %Engine, ptr %engine, i32 0, i32 1
  call void @set_address(ptr %mailbox, i32 48, ptr @$yield_function)
  call void @set_address(ptr %mailbox, i32 49, ptr @$yield_function)
  %registers = call ptr @registers_of(ptr %engine)
  %bytes = mul i64 $registers, 8
  call void @llvm.memcpy.p0.p0.i64(ptr %registers, ptr @first_registers, i64 %bytes, i1 false)
  call void @set_address(ptr %registers, i32 $MAILBOX, ptr %mailbox)
  call void @set(ptr %registers, i32 $THREADS, i64 1)
  %fault = getelementptr i64, ptr %registers, i32 $FAULT
  call void @set_address(ptr %registers, i32 $FAULT_ADDRESS, ptr %fault)
  br label %look
look:
  %link.at = phi ptr [@links, %fill], [%link.next, %join]
  %link = load %Link, ptr %link.at
  %number = extractvalue %Link %link, 0
  %more = icmp sge i32 %number, 0
  br i1 %more, label %join, label %done
join:
  %fixed = extractvalue %Link %link, 1
  %offset = extractvalue %Link %link, 2
  %is.fixed = icmp ne ptr %fixed, null
  %weight = getelementptr i8, ptr %weights, i64 %offset
  %address = select i1 %is.fixed, ptr %fixed, ptr %weight
  call void @set_address(ptr %registers, i32 %number, ptr %address)
  %link.next = getelementptr %Link, ptr %link.at, i32 1
  br label %look
done:
  store ptr %engine, ptr %result
  ret i32 $OK
fail:
  %status = phi i32 [$ERROR_WEIGHTS, %entry], [$ERROR_MEMORY, %ask]
  call void @free_block(ptr %own)
  ret i32 %status
}

define i32 @${name}_load(ptr %path, ptr %result) #1 {
entry:
  %allowed = call i32 @check_before_loading(ptr %path, ptr %result)
  %may = icmp eq i32 %allowed, $OK
  br i1 %may, label %ask, label %fail
ask:
  ; One byte more, to detect a longer file.
  %capacity = add i64 $weights_bytes, 1
  %block = call ptr @new_block(i64 %capacity)
  %got = icmp ne ptr %block, null
  br i1 %got, label %open, label %fail
open:
  %file = call ptr @fopen(ptr %path, ptr @read_binary)
  %is.open = icmp ne ptr %file, null
  br i1 %is.open, label %read, label %fail
read:
  %max.count = inttoptr i64 %capacity to ptr
  %count = call ptr @fread(ptr %block, ptr inttoptr (i32 1 to ptr), ptr %max.count, ptr %file)
  %error = call i32 @ferror(ptr %file)
  call i32 @fclose(ptr %file)
  %is.read = icmp eq i32 %error, 0
  %cause = select i1 %is.read, i32 $ERROR_WEIGHTS, i32 $ERROR_FILE
  %is.whole = icmp eq ptr %count, inttoptr (i64 $weights_bytes to ptr)
  br i1 %is.whole, label %make, label %fail
make:
  %made = call i32 @new_engine(ptr %block, ptr %block, ptr %result)
  ret i32 %made
fail:
  %status = phi i32 [%allowed, %entry], [$ERROR_MEMORY, %ask], [$ERROR_FILE, %open], [%cause, %read]
  %unused = phi ptr [null, %entry], [null, %ask], [%block, %open], [%block, %read]
  call void @free_block(ptr %unused)
  ret i32 %status
}

define i32 @${name}_load_memory(ptr %weights, ptr %size, ptr %result) #1 {
entry:
  %allowed = call i32 @check_before_loading(ptr %weights, ptr %result)
  %may = icmp eq i32 %allowed, $OK
  br i1 %may, label %measure, label %fail
measure:
  %is.whole = icmp eq ptr %size, inttoptr (i64 $weights_bytes to ptr)
  br i1 %is.whole, label %place, label %fail
place:
  %number = ptrtoint ptr %weights to i32
  %past = and i32 %number, 63
  %is.aligned = icmp eq i32 %past, 0
  br i1 %is.aligned, label %make, label %ask
ask:
  %block = call ptr @new_block(i64 $weights_bytes)
  %got = icmp ne ptr %block, null
  br i1 %got, label %copy, label %fail
copy:
  call void @llvm.memcpy.p0.p0.i64(ptr %block, ptr %weights, i64 $weights_bytes, i1 false)
  br label %make
make:
  %used = phi ptr [%weights, %place], [%block, %copy]
  %own = phi ptr [null, %place], [%block, %copy]
  %made = call i32 @new_engine(ptr %used, ptr %own, ptr %result)
  ret i32 %made
fail:
  %status = phi i32 [%allowed, %entry], [$ERROR_WEIGHTS, %measure], [$ERROR_MEMORY, %ask]
  ret i32 %status
}

define void @${name}_unload(ptr %engine) #1 {
entry:
  %registers = call ptr @registers_of(ptr %engine)
  %exists = icmp ne ptr %engine, null
  br i1 %exists, label %look, label %done
look:
  %number.at = phi ptr [@blocks, %entry], [%number.next, %release]
  %number = load i32, ptr %number.at
  %more = icmp sge i32 %number, 0
  br i1 %more, label %release, label %finish
release:
  %block = call ptr @get_address(ptr %registers, i32 %number)
  call void @free_block(ptr %block)
  %number.next = getelementptr i32, ptr %number.at, i32 1
  br label %look
finish:
  %own = call ptr @setting(ptr %engine, i32 0)
  call void @free_block(ptr %own)
  call void @free(ptr %engine)
  br label %done
done:
  ret void
}

; Running

define i32 @${name}_set_threads(ptr %engine, i32 %threads, ptr %parallel, ptr %pool) #1 {
  %exists = icmp ne ptr %engine, null
  %has.function = icmp ne ptr %parallel, null
  %limit = select i1 %has.function, i32 $max_threads, i32 1
  %others = sub i32 %threads, 1
  %in.range = icmp ult i32 %others, %limit
  %fine = and i1 %exists, %in.range
  br i1 %fine, label %keep, label %fail
keep:
  %registers = call ptr @registers_of(ptr %engine)
  %wide = zext i32 %threads to i64
  call void @set(ptr %registers, i32 $THREADS, i64 %wide)
  call void @set_settings(ptr %engine, i32 1, ptr %parallel, ptr %pool)
  ret i32 $OK
fail:
  ret i32 $ERROR_ARGUMENT
}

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
  %mailbox = getelementptr %Engine, ptr %engine, i32 0, i32 1
  %me = zext i32 %ticket to i64
  call void @serve(ptr %mailbox, i64 %me, i64 128)
  br label %look
done:
  ret void
}

define internal i32 @idle() #1 {
  ret i32 0
}

define i32 @${name}_run(ptr %engine, ptr %inputs, ptr %outputs) #1 {
entry:
  %run = alloca %Run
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
  ; The status stays so if the caller's parallel function never calls the job.
  store %Run { ptr null, i32 0, i32 0, i32 $ERROR_ARGUMENT }, ptr %run
  store ptr %engine, ptr %run
  %wide = call i64 @get(ptr %registers, i32 $THREADS)
  %threads = trunc i64 %wide to i32
  %is.alone = icmp eq i32 %threads, 1
  br i1 %is.alone, label %alone, label %together
alone:
  call void @job(ptr %run)
  br label %ended
together:
  %parallel = call ptr @setting(ptr %engine, i32 1)
  %pool = call ptr @setting(ptr %engine, i32 2)
  call void %parallel(ptr %pool, i32 %threads, ptr @job, ptr %run)
  br label %ended
ended:
  %status.at = getelementptr %Run, ptr %run, i32 0, i32 3
  %status = load i32, ptr %status.at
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
declare i32 @memcmp(ptr, ptr, ptr) nounwind
declare ptr @fopen(ptr, ptr) nounwind
declare ptr @fread(ptr, ptr, ptr, ptr) nounwind
declare i32 @ferror(ptr) nounwind
declare i32 @fclose(ptr) nounwind
declare i32 @clock() nounwind
declare i32 @sched_yield() nounwind
