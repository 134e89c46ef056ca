// A payload that comes unasked, in segments behind its request.
#pragma once

#include "memory/staging.hpp"
#include "rdm/transfer.hpp"

namespace srd::rdm {

class Assembly : public Transfer {
public:
    using Transfer::Transfer;

    // With what has come so far. One that is refused still has segments to swallow.
    void begin(Bytes payload, Status status = Status::ok) {
        status_ = status;
        if (payload.size() < length()) transfers_.set_assembly(*this);
        on_segment(payload);
    }

private:
    void on_segment(Bytes payload) override {
        if (!staging_.write(buffers_, next_, payload, wanted())) status_ = Status::local_access;
        next_ += payload.size();
        if (next_ == length()) end(Status::ok);
    }
    void revoke() override {
        status_ = Status::local_access;
        buffers_ = {};
    }
    bool outlasts_close() const override { return true; }

    Staging staging_;
    std::uint64_t next_ = 0;
};

}  // namespace srd::rdm
