// Compiles only if our declarations agree with Neuware's headers. See ANYNPU_CHECK_NEUWARE.
#pragma once

#include "plugins/cambricon/sdk/declarations.h"
// Theirs come second, since they may define some of our names as macros.
#include <cncl.h>
#include <cnnl.h>
#include <cnrt.h>

#include "anynpu/sdk_check.h"

CNRT_CONSTANTS(ANYNPU_SDK_CHECK_CONSTANT)
CNCL_CONSTANTS(ANYNPU_SDK_CHECK_CONSTANT)
CNNL_CONSTANTS(ANYNPU_SDK_CHECK_CONSTANT)
ANYNPU_SDK_CHECK_TABLE(anynpu::cambricon::Cnrt, CNRT_FUNCTIONS)
ANYNPU_SDK_CHECK_TABLE(anynpu::cambricon::Cncl, CNCL_FUNCTIONS)
ANYNPU_SDK_CHECK_TABLE(anynpu::cambricon::Cnnl, CNNL_FUNCTIONS)
