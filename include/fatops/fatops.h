// The whole C++ API.
#pragma once

#include "fatops/array.h"
#include "fatops/bias_act.h"
#include "fatops/coordinates.h"
#include "fatops/correlation.h"
#include "fatops/deform_attn.h"
#include "fatops/dlpack.h"
#include "fatops/filter_interpolation.h"
#include "fatops/filtered_lrelu.h"
#include "fatops/flow_projection.h"
#include "fatops/image.h"
#include "fatops/inspect.h"
#include "fatops/memory.h"
#include "fatops/normalize_rows.h"
#include "fatops/owned_maps.h"
#include "fatops/sparse_conv.h"
#include "fatops/upfirdn2d.h"
