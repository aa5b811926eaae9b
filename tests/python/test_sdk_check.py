"""sdk_check.h finds each kind of difference between a plugin's declarations and an SDK's."""

import re
import subprocess
import sys
from pathlib import Path

from ranks import ROOT

SOURCE = """
#include "anynpu/sdk_library.h"
namespace ours {
using Status = int32_t;
using Queue = void*;
using Event = void*;
struct Id { char bytes[128]; };
#define CONSTANTS(X) X(Status, kSame, 0) X(Status, kMoved, 1)
#define FUNCTIONS(X) \\
  X(kRequired, Status(Queue, size_t), same) X(kRequired, Status(Queue), renamed_v2, renamed) \\
  X(kOptional, Status(), optional) X(kRequired, Status(), missing) \\
  X(kRequired, Status(Queue, Event), swapped) X(kRequired, Status(int32_t), widened) \\
  X(kRequired, Status(Id*), grown) X(kRequired, Status(), other_v2, other)
CONSTANTS(ANYNPU_SDK_CONSTANT)
ANYNPU_SDK_TABLE(Table, FUNCTIONS);
}

extern "C" {
enum Status { kSame = 0, kMoved = 2 };
typedef struct TheirQueue* Queue;
typedef struct TheirEvent* Event;
struct Id { char bytes[136]; };
Status same(Queue, size_t), renamed(Queue), swapped(Event, Queue), widened(int64_t), grown(Id*);
Status other_v2(), other(int);
}

#include "anynpu/sdk_check.h"
CONSTANTS(ANYNPU_SDK_CHECK_CONSTANT)
ANYNPU_SDK_CHECK_TABLE(ours::Table, FUNCTIONS)
"""


def test_only_the_planted_differences_fail_to_compile():
    tools = Path(sys.executable).resolve().parents[1]
    includes = [f"-I{ROOT}/core/abi", f"-I{ROOT}/core/kit", "-isystem", tools / "include"]
    command = [tools / "bin" / "g++", "-std=c++20", "-fsyntax-only", "-DBOOST_DLL_USE_STD_FS"]
    result = subprocess.run(
        [*command, *includes, "-x", "c++", "-"], input=SOURCE, capture_output=True, text=True
    )
    assert re.findall(r"error: (?:static assertion failed: )?(.*)", result.stderr) == [
        "kMoved has another value in the SDK",
        "the SDK does not declare missing",
        "swapped has another signature in the SDK",
        "widened has another signature in the SDK",
        "other has another signature in the SDK",
        "a type that grown takes has another size in the SDK",
    ]
