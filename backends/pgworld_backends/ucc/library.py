"""Finds libucc, and describes the part of its interface that pgworld calls. No compiler is needed."""

import functools
import os
from typing import Any, NamedTuple

from pgworld import BackendUnavailableError, Error
from pgworld_backends.environment import native_variables

OK, IN_PROGRESS = 0, 1
_FILE = "libucc.so.1"
_HOW_TO_GET_IT = (
    "Install it with `micromamba create -p ~/ucc -c conda-forge ucc` and set UCC_HOME=~/ucc, or on a recent "
    "Debian or Ubuntu with `apt install libucc-dev`. It exists only for Linux, and PyPI's `ucc` is "
    "something else."
)
_SETTINGS = {
    "UCX_TLS": "self,sm",  # The default listens on every network interface.
    "UCX_MM_ERROR_HANDLING": "y",  # Otherwise UCC, which asks for error handling, finds no transport.
    "UCX_MEM_EVENTS": "no",  # Otherwise it patches libc's mmap.
    "UCX_DEBUG_SIGNO": "0",
    "UCX_HANDLE_ERRORS": "none",
    "UCX_ERROR_SIGNALS": "",
    "UCX_WARN_UNUSED_ENV_VARS": "n",
    "UCC_CLS": "basic",
    "UCC_TLS": "ucp,self",
}

# The layouts of UCC's 1.x ABI. A `mask` says which fields are set, so the others are only padding.
_DECLARATIONS = """
struct request { int status; };
struct lib_params { uint64_t mask; int thread_mode; uint64_t unused[3]; };
struct context_params { uint64_t mask; uint64_t unused[16]; };
struct oob {
    int (*start)(void *, void *, size_t, void *, void **);
    int (*test)(void *);
    int (*release)(void *);
    void *owner;
    uint32_t size, rank;
};
struct team_params {
    uint64_t mask, unused_a[3], rank, unused_b;
    int rank_range;
    uint64_t unused_c[2];
    struct oob oob;
    uint64_t unused_d[16];
};
struct whole { uintptr_t address; uint64_t count, datatype; int memory; };
struct pieces { uintptr_t address; uint64_t *counts, *offsets, datatype; int memory; };
union buffer { struct whole whole; struct pieces pieces; };
struct arguments {
    uint64_t mask;
    int kind;
    union buffer source, target;
    int op;
    uint64_t flags, root;
    int error_type;
    uint16_t tag;
    uint64_t unused_a[4];
    struct { uint64_t start; int64_t stride; uint64_t size; } active_set;
    uint64_t unused_b[8];
};

const char *ucc_status_string(int);
const char *ucc_get_version_string(void);
void ucc_get_version(unsigned *, unsigned *, unsigned *);
int ucc_lib_config_read(const char *, const char *, void **);
void ucc_lib_config_release(void *);
int ucc_init_version(unsigned, unsigned, const struct lib_params *, void *, void **);
int ucc_finalize(void *);
int ucc_context_config_read(void *, const char *, void **);
void ucc_context_config_release(void *);
int ucc_context_create(void *, const struct context_params *, void *, void **);
int ucc_context_progress(void *);
int ucc_context_destroy(void *);
int ucc_team_create_post(void **, uint32_t, const struct team_params *, void **);
int ucc_team_create_test(void *);
int ucc_team_destroy(void *);
int ucc_collective_init(struct arguments *, struct request **, void *);
int ucc_collective_post(struct request *);
int ucc_collective_finalize(struct request *);
"""


class Library(NamedTuple):
    ffi: Any
    c: Any

    @property
    def version(self) -> str:
        return self.ffi.string(self.c.ucc_get_version_string()).decode()

    def check(self, status: int, action: str) -> int:
        if status < 0:
            raise Error(
                f"UCC could not {action}: {self.ffi.string(self.c.ucc_status_string(status)).decode()}"
            )
        return status

    def create(self, name: str, *arguments: Any, kind: str = "void *") -> Any:
        """Call a function whose last argument receives what it makes."""
        made = self.ffi.new(f"{kind}*")
        self.check(getattr(self.c, name)(*arguments, made), f"complete {name}")
        return made[0]


settings = functools.partial(native_variables, _SETTINGS)
"""UCC and UCX read these when they load, and when they make a context."""


def load() -> Library:
    """From `UCC_HOME` if that is set. Otherwise from the conda environment, or else the system's loader."""
    home, conda = os.environ.get("UCC_HOME"), os.environ.get("CONDA_PREFIX")
    prefixes = [os.path.expanduser(prefix) for prefix in (home or conda,) if prefix]
    paths = [os.path.join(prefix, folder, _FILE) for prefix in prefixes for folder in ("lib", "lib64")]
    found = next(filter(os.path.exists, paths), None)
    if home and not found:
        raise BackendUnavailableError(f"UCC_HOME is {home}, but there is no {paths[0]}. {_HOW_TO_GET_IT}")
    return _open(found or _FILE)


@functools.cache
def _open(path: str) -> Library:
    try:
        import cffi
    except ImportError:
        raise BackendUnavailableError("the ucc backend needs cffi: pip install 'pgworld[ucc]'") from None
    ffi = cffi.FFI()
    ffi.cdef(_DECLARATIONS)
    try:
        with settings():
            return Library(ffi, ffi.dlopen(path))
    except OSError as error:
        reason = f" ({error})" if os.path.exists(path) else ""
        raise BackendUnavailableError(f"the UCC library cannot be loaded{reason}. {_HOW_TO_GET_IT}") from None
