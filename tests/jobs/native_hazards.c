/* C code that does not forgive a careless profiler. SPIN names the busy function, to tell builds apart. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/io_uring.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#ifndef SPIN
#define SPIN spin
#endif

void SPIN(long rounds) {
    for (volatile long i = 0; i < rounds; i++) {
    }
}

/* Works, then waits in calls that any stop would fail, without retrying. Returns how many did fail. */
int count_interruptions(int times, long rounds) {
    int failures = 0, poller = epoll_create1(0), pair[2];
    struct epoll_event event;
    struct timeval timeout = {0, 1000};
    char byte;
    socketpair(AF_UNIX, SOCK_STREAM, 0, pair);
    setsockopt(pair[0], SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
    for (int i = 0; i < times; i++) {
        SPIN(rounds);
        if (i % 4) {
            failures += epoll_wait(poller, &event, 1, 1) < 0;
        } else {
            failures += recv(pair[0], &byte, 1, 0) < 0 && errno == EINTR;
        }
    }
    close(poller), close(pair[0]), close(pair[1]);
    return failures;
}

/* Spends nearly all of its time in page faults. It is named so as to get a row. */
void cblas_sscal(long pages) {
    volatile char *memory = mmap(NULL, pages * 4096, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (long page = 0; page < pages; page++) {
        memory[page * 4096] = 1;
    }
    munmap((void *)memory, pages * 4096);
}

/* As generated kernels do, it has no unwind rules, and a frame of its own. Data, if any, goes into BP. */
void ruleless(long rounds, long frame_bytes, long data);
__asm__(".text\n.globl ruleless\n.hidden ruleless\nruleless:\n"
        "push %rbx; push %rbp; push %r12; mov %rdi, %rbx; sub %rsi, %rsp\n"
        "mov %rsp, %rdi; mov %rsi, %rcx; xor %eax, %eax; rep stosb; test %rdx, %rdx; cmovnz %rdx, %rbp\n"
        "1: dec %rbx; jnz 1b\n"
        "add %rsi, %rsp; pop %r12; pop %rbp; pop %rbx; ret\n");

/* These two are named so as to get a row. The array's variable size makes the first need the frame pointer. */
void cblas_saxpy(long rounds) {
    volatile char scratch[rounds % 8 + 1];
    ruleless(rounds, 64, 1);
    scratch[0] = 0;
}

void cblas_sdot(long rounds) {
    ruleless(rounds, 80 << 10, 0);
    __asm__ volatile(""); /* no tail call */
}

/* Each of these waits for minutes, unless a stop makes it fail. */
void wait_in_epoll_wait(void) {
    struct epoll_event event;
    dprintf(1, "waiting\n");
    epoll_wait(epoll_create1(0), &event, 1, 600000);
}

void wait_in_sendfile(void) {
    int pair[2];
    struct timeval timeout = {600, 0};
    char filling[4096] = {0};
    socketpair(AF_UNIX, SOCK_STREAM, 0, pair);
    setsockopt(pair[0], SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
    while (send(pair[0], filling, sizeof filling, MSG_DONTWAIT) > 0) {
    }
    int file = open("/proc/self/exe", O_RDONLY);
    dprintf(1, "waiting\n");
    sendfile(pair[0], file, NULL, 1);
}

void wait_in_io_uring_enter(void) {
    struct io_uring_params parameters = {0};
    int ring = syscall(SYS_io_uring_setup, 1, &parameters);
    dprintf(1, ring < 0 ? "waiting is unavailable\n" : "waiting\n");
    syscall(SYS_io_uring_enter, ring, 0, 1, IORING_ENTER_GETEVENTS, NULL, 0);
}

/* Leaves the calling thread in uninterruptible sleep until `fd` can be read. */
int sleep_in_vfork(int fd) {
    char byte;
    int child = vfork();
    if (child == 0) {
        _exit(read(fd, &byte, 1) != 1);
    }
    return child;
}
