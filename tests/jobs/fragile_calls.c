/* System calls that a ptrace stop makes fail or return short, made by code that does not retry them. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/random.h>
#include <sys/sem.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#define IS(name) !strcmp(call, name)

static char block[1 << 18], other_block[1 << 16];
static int epoll, quiet[2], busy[2], listener, zeros, semaphores = -1;
static aio_context_t aio;

static void *drain(void *unused) {
    while (read(busy[1], other_block, sizeof other_block) > 0) usleep(100);
    return NULL;
}

static void *feed(void *unused) {
    while (write(busy[1], other_block, sizeof other_block) > 0) usleep(100);
    return NULL;
}

int prepare(const char *call) {
    pthread_t peer;
    struct sockaddr_un any = {AF_UNIX};
    zeros = open("/dev/zero", O_RDONLY);
    epoll = epoll_create1(0);
    listener = socket(AF_UNIX, SOCK_STREAM, 0);
    if (bind(listener, (void *)&any, sizeof any.sun_family) || listen(listener, 1)) return -1;
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, quiet) || socketpair(AF_UNIX, SOCK_STREAM, 0, busy)) return -1;
    if (IS("semtimedop")) return (semaphores = semget(IPC_PRIVATE, 1, 0600)) < 0;
    if (IS("io_getevents")) return syscall(SYS_io_setup, 1, &aio);
    if (IS("write") || IS("waitall")) return pthread_create(&peer, NULL, IS("write") ? drain : feed, NULL);
    return 0;
}

void clean_up(void) { semctl(semaphores, 0, IPC_RMID); }

/* Returns 1 if the call timed out, or moved the whole block. */
int make(const char *call, int ms) {
    struct timespec time = {ms / 1000, ms % 1000 * 1000000};
    struct timeval limit = {ms / 1000, ms % 1000 * 1000};
    struct epoll_event event;
    struct io_event done;
    struct sembuf take = {0, -1, 0};
    sigset_t none;
    sigemptyset(&none);
    setsockopt(IS("accept") ? listener : quiet[0], SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
    if (IS("poll")) return poll(NULL, 0, ms) == 0;
    if (IS("epoll_wait")) return epoll_wait(epoll, &event, 1, ms) == 0;
    if (IS("epoll_pwait")) return epoll_pwait(epoll, &event, 1, ms, NULL) == 0;
    if (IS("masked")) return epoll_pwait(epoll, &event, 1, ms, &none) == 0;
    if (IS("sigtimedwait")) return sigtimedwait(&none, NULL, &time) < 0 && errno == EAGAIN;
    if (IS("semtimedop")) return semtimedop(semaphores, &take, 1, &time) < 0 && errno == EAGAIN;
    if (IS("io_getevents")) return syscall(SYS_io_getevents, aio, 1, 1, &done, &time) == 0;
    if (IS("read")) return read(quiet[0], block, 1) < 0 && errno == EAGAIN;
    if (IS("recv")) return recv(quiet[0], block, 1, 0) < 0 && errno == EAGAIN;
    if (IS("accept")) return accept(listener, NULL, NULL) < 0 && errno == EAGAIN;
    if (IS("zeros")) return read(zeros, block, sizeof block) == sizeof block;
    if (IS("getrandom")) return getrandom(block, sizeof block, 0) == sizeof block;
    if (IS("write")) return write(busy[0], block, sizeof block) == sizeof block;
    if (IS("waitall")) return recv(busy[0], block, sizeof block, MSG_WAITALL) == sizeof block;
    return 0;
}
