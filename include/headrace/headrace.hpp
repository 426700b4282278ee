// Everything that Headrace offers. Start with load.hpp.
#pragma once

#include "headrace/checkpoints.hpp"
#include "headrace/codec.hpp"
#include "headrace/dataset.hpp"
#include "headrace/doctor.hpp"
#include "headrace/dtype.hpp"
#include "headrace/engine.hpp"
#include "headrace/error.hpp"
#include "headrace/file.hpp"
#include "headrace/load.hpp"
#include "headrace/options.hpp"
#include "headrace/reader.hpp"
#include "headrace/report.hpp"
#include "headrace/save.hpp"
#include "headrace/stats.hpp"
#include "headrace/tensor.hpp"
#include "headrace/version.hpp"
