/* C code that does not forgive a careless profiler. SPIN names the busy function, to tell builds apart. */
#define _GNU_SOURCE
#include <errno.h>
#include <sys/epoll.h>
#include <sys/socket.h>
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

/* Leaves the calling thread in uninterruptible sleep until `fd` can be read. */
int sleep_in_vfork(int fd) {
    char byte;
    int child = vfork();
    if (child == 0) {
        _exit(read(fd, &byte, 1) != 1);
    }
    return child;
}
