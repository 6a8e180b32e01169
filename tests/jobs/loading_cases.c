/* The C half of loading_cases.py: code that notices if its thread is not given back exactly. */
#define _GNU_SOURCE
#include <errno.h>
#include <linux/futex.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int Py_AddPendingCall(int (*)(void *), void *);

static volatile sig_atomic_t released;
static long signals;

static void release(int number) { released = 1; }
static void count(int number) { __atomic_add_fetch(&signals, 1, __ATOMIC_RELAXED); }
static int nothing(void *unused) { return 0; }

static void handle(int number, void (*handler)(int)) {
    struct sigaction action = {.sa_handler = handler};
    sigaction(number, &action, NULL);
}

void count_signals(void) { handle(SIGRTMIN, count); }
long signals_counted(void) { return signals; }

void churn_heap(void) {
    for (int i = 0; i < 1000; i++) {
        char *volatile block = malloc(16 + i * 37 % 9000);
        memset(block, 1, 16);
        free(block);
    }
}

void queue_calls(void) {
    for (int i = 0; i < 8; i++) Py_AddPendingCall(nothing, NULL);
}

/* Blocks in one call that is never retried. Returns 1 if nothing but SIGUSR1 ended it. */
int block_in(const char *call) {
    int ends[2], word = 0;
    struct timespec long_time = {.tv_sec = 600};
    handle(SIGUSR1, release);
    if (pipe(ends)) return 0;
    struct pollfd never = {.fd = ends[0], .events = POLLIN};
    if (!strcmp(call, "read")) (void)!read(ends[0], &word, 1);
    if (!strcmp(call, "poll")) poll(&never, 1, 600000);
    if (!strcmp(call, "nanosleep")) nanosleep(&long_time, NULL);
    if (!strcmp(call, "futex")) syscall(SYS_futex, &word, FUTEX_WAIT, 0, &long_time);
    return released && errno == EINTR;
}

#define EACH(text) ".irp n,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n" text "\n.endr\n"

/* Adds 1 in every lane of 15 vector registers, with canaries all over the red zone and the carry flag live.
   Returns 0 if all is as it must be. */
__asm__(".globl check_vectors\n.type check_vectors,@function\ncheck_vectors:\n"
        "movabs $0x5ca1ab1e5ca1ab1e, %rsi\n"
        "mov %rsi, -128(%rsp)\n"
        EACH("mov %rsi, -8*\\n(%rsp)")
        "vpcmpeqd %ymm0, %ymm0, %ymm0\n"
        EACH("vpxor %ymm\\n, %ymm\\n, %ymm\\n")
        "mov %edi, %ecx\n"
        "stc\n"
        "1:\n"
        EACH("vpsubd %ymm0, %ymm\\n, %ymm\\n")
        "dec %ecx\njnz 1b\n"
        "jnc 2f\n"
        "vmovd %edi, %xmm0\nvpbroadcastd %xmm0, %ymm0\n"
        EACH("vpxor %ymm0, %ymm\\n, %ymm\\n\nvptest %ymm\\n, %ymm\\n\njnz 2f\ncmp %rsi, -8*\\n(%rsp)\njne 2f")
        "cmp %rsi, -128(%rsp)\njne 2f\n"
        "vzeroupper\nxor %eax, %eax\nret\n"
        "2:\nvzeroupper\nmov $1, %eax\nret\n");

int has_alternate_stack(void) {
    stack_t stack;
    return !sigaltstack(NULL, &stack) && !(stack.ss_flags & SS_DISABLE);
}
