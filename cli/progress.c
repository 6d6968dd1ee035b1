#include "progress.h"

#include <signal.h>
#include <stdatomic.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

#include "print.h"

#define FIRST_DRAW_SECONDS 0.2
#define REDRAW_SECONDS 0.1

static atomic_bool interrupted;
static struct {
    const char *verb;
    bool on_terminal;
    double started;
    double next_draw; /* in seconds since the start */
    int drawn_width;
} line;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

double progress_seconds(void) {
    return now() - line.started;
}

static void draw(uint64_t done, uint64_t total, double seconds) {
    const double rate = (double)done / seconds;
    short_text text = {0};
    text_append(&text, "%s %3.0f%%  %s of %s  %s/s", line.verb, total ? 100.0 * (double)done / (double)total : 100.0,
                format_bytes(done).text, format_bytes(total).text, format_bytes((uint64_t)rate).text);
    if (done && done < total) {
        const unsigned long left = (unsigned long)((double)(total - done) / rate) + 1;
        text_append(&text, "  %lu:%02lu left", left / 60, left % 60);
    }
    /* A line that wraps cannot be drawn over. */
    struct winsize window = {0};
    const int room = ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col ? window.ws_col - 1 : 79;
    line.drawn_width = fprintf(stderr, "\r%-*.*s", line.drawn_width, room, text.text) - 1;
    fflush(stderr);
}

static bool report(void *context, uint64_t done, uint64_t total) {
    (void)context;
    if (line.on_terminal && progress_seconds() >= line.next_draw) {
        draw(done, total, progress_seconds());
        line.next_draw = progress_seconds() + REDRAW_SECONDS;
    }
    return !interrupted;
}

void progress_clear(void) {
    if (line.drawn_width > 0) {
        fprintf(stderr, "\r%*s\r", line.drawn_width, "");
        fflush(stderr);
        line.drawn_width = 0;
    }
}

static void on_signal(int number) {
    (void)number;
    interrupted = true;
}

optstate_work_options progress_start(const char *verb, uint64_t memory_bytes) {
    line.verb = verb;
    line.on_terminal = isatty(STDERR_FILENO);
    line.started = now();
    line.next_draw = FIRST_DRAW_SECONDS;

    /* Schedulers and `timeout` may send SIGTERM more than once, so only Ctrl-C goes back to killing. */
    const struct sigaction always = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    const struct sigaction once = {.sa_handler = on_signal, .sa_flags = SA_RESTART | SA_RESETHAND};
    struct sigaction hangup;
    sigaction(SIGINT, line.on_terminal ? &once : &always, NULL);
    sigaction(SIGTERM, &always, NULL);
    if (sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler != SIG_IGN) { /* as under nohup */
        sigaction(SIGHUP, &always, NULL);
    }
    return (optstate_work_options){.memory_bytes = memory_bytes, .progress = report};
}
