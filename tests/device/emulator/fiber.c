#include "tests/device/emulator/fiber.h"

#include <sys/mman.h>

#include "common/base.h"

#ifndef STACK_BYTES /* The simulator's fibers are whole programs, and need more. */
#define STACK_BYTES ((size_t)64 << 10)
#endif
#define GUARD_BYTES 4096
#define SAVED_REGISTERS 6

struct stack {
    void *pointer; /* While it is switched out. */
    const void *bottom;
    size_t size;
};

struct fiber {
    struct stack own, resumer;
    void (*entry)(void);
};

static struct fiber *running;

/* AddressSanitizer must be told of each switch. Without it, these are NULL. */
__attribute__((weak)) void __sanitizer_start_switch_fiber(void **state, const void *bottom, size_t size);
__attribute__((weak)) void __sanitizer_finish_switch_fiber(void *state, const void **bottom, size_t *size);

/* Pushes the registers that a callee must keep, changes stacks, and pops the other side's. */
void fiber_swap(void **save, void *load);
__asm__(".pushsection .text\n"
        ".globl fiber_swap; .hidden fiber_swap\n"
        "fiber_swap:\n"
        "    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
        "    mov %rsp, (%rdi)\n"
        "    mov %rsi, %rsp\n"
        "    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
        "    ret\n"
        ".popsection");

/* Learns the bounds of `from`, the stack that was just left: a resumer's are known no other way. */
static void arrive(void *sanitizer_state, struct stack *from)
{
    if (__sanitizer_finish_switch_fiber)
        __sanitizer_finish_switch_fiber(sanitizer_state, &from->bottom, &from->size);
}

static void visit(struct stack *here, struct stack *there)
{
    void *sanitizer_state = NULL;
    if (__sanitizer_start_switch_fiber)
        __sanitizer_start_switch_fiber(&sanitizer_state, there->bottom, there->size);
    fiber_swap(&here->pointer, there->pointer);
    arrive(sanitizer_state, there);
}

static void start(void)
{
    arrive(NULL, &running->resumer);
    running->entry();
}

struct fiber *fiber_new(void (*entry)(void))
{
    char *memory = mmap(NULL, GUARD_BYTES + STACK_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    DSP_ASSERT(memory != MAP_FAILED);
    char *bottom = memory + GUARD_BYTES;
    int refused = mprotect(bottom, STACK_BYTES, PROT_READ | PROT_WRITE);
    DSP_ASSERT(!refused);

    /* What fiber_swap() expects to pop, and above it a null return address, as if start() had been called. */
    uintptr_t *frame = (uintptr_t *)(bottom + STACK_BYTES) - 2;
    frame[0] = (uintptr_t)start;

    struct fiber *f = DSP_NEW(struct fiber);
    *f = (struct fiber){.own = {frame - SAVED_REGISTERS, bottom, STACK_BYTES}, .entry = entry};
    return f;
}

void fiber_resume(struct fiber *f)
{
    running = f;
    visit(&f->resumer, &f->own);
}

void fiber_yield(struct fiber *self)
{
    visit(&self->own, &self->resumer);
}
