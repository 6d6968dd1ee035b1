/* The SIGTERM handler of a DataLoader's worker. Python's handlers are not told who sent a signal. */
#include "binding.h"

#include <signal.h>
#include <sys/prctl.h>
#include <unistd.h>

static pid_t worker;
static pid_t trainer;

/* The trainer ends its workers with this signal, and expects the status 0. From anyone else, it ends the worker once
 * the trainer is gone: at once if that has no handler, and otherwise after its last save. */
static void on_sigterm(int number, siginfo_t *info, void *context) {
    (void)context;
    const bool is_worker = getpid() == worker; /* and not a child of it */
    if (is_worker && info->si_pid == trainer) {
        _exit(0);
    }
    if (!is_worker || prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != trainer) {
        signal(number, SIG_DFL);
        raise(number);
    }
}

static PyObject *outlast_sigterm(PyObject *module, PyObject *unused) {
    (void)module;
    (void)unused;
    worker = getpid();
    trainer = getppid();
    const struct sigaction action = {.sa_sigaction = on_sigterm, .sa_flags = SA_SIGINFO | SA_RESTART};
    return sigaction(SIGTERM, &action, NULL) == 0 ? Py_NewRef(Py_None) : PyErr_SetFromErrno(PyExc_OSError);
}

static PyMethodDef functions[] = {
    {"outlast_sigterm", outlast_sigterm, METH_NOARGS, NULL},
    {NULL},
};

int ost_py_add_signals(PyObject *module) {
    return PyModule_AddFunctions(module, functions);
}
