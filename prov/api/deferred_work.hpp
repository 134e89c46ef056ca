// The deferred work queue of fi_trigger(3).
#pragma once

#include <rdma/fi_trigger.h>

#include "api/domain.hpp"

namespace srd::api {

void queue_work(Domain& domain, const fi_deferred_work& work);
void cancel_work(Domain& domain, const fi_deferred_work& work);
// `which` is null for all work, or else a counter, or work whose triggering counter is meant.
void flush_work(Domain& domain, void* which);

}  // namespace srd::api
