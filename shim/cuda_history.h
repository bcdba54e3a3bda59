// PyTorch's memory history: the runtime's events, with the stacks that PyTorch gathers for them.
#pragma once

#include <atomic>
#include <chrono>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <set>

#include "cuda_routes.h"
#include "releases.h"

namespace halomem {

using Stack = std::shared_ptr<c10::GatheredContext>;

class History {
public:
    // The labels that PyTorch has set for this thread's allocations.
    static inline thread_local std::vector<std::string> compile_contexts;
    static inline thread_local std::string metadata;

    // Gathers a stack trace for the events of one call into the runtime. That takes the GIL, so it
    // is done before the call, when no lock is held.
    class Caller {
    public:
        Caller(const History& history, stock::RecordContext least) {
            const auto gather = history.gather_.load();
            if (gather == nullptr || history.when_ < least) return;
            stack_ = gather();
            outer_ = std::exchange(current_, stack_.get() ? &stack_ : nullptr);
        }
        Caller(const Caller&) = delete;
        ~Caller() {
            if (stack_) current_ = outer_;
        }
        static Stack stack() { return current_ ? *current_ : nullptr; }

    private:
        static inline thread_local const Stack* current_;
        Stack stack_;
        const Stack* outer_ = nullptr;
    };

    bool is_on() const { return is_on_; }

    void configure(bool is_on, stock::CreateContextFn gather, size_t most_events,
                   stock::RecordContext when, bool clears,
                   const std::vector<std::string>& skipped) {
        const std::lock_guard held(mutex_);
        skipped_.clear();
        for (const std::string& name : skipped) skipped_.insert(action_named(name));
        is_on_ = is_on;
        is_wanted_ = is_wanted_ || is_on;
        when_ = is_on ? when : stock::RecordContext::NEVER;
        gather_ = is_on ? gather : nullptr;
        most_events_ = std::max<size_t>(most_events, 1);
        if (!is_on || clears) {
            events_.clear();
            annotations_.clear();
        }
    }

    void track(stock::AllocatorTraceTracker tracker) {
        const std::lock_guard held(mutex_);
        trackers_.push_back(std::move(tracker));
        is_wanted_ = true;
    }

    void record(const Event& event) {
        if (!is_wanted_) return;
        const std::lock_guard held(mutex_);
        const std::pair object(event.device, event.piece.object);
        Stack stack = Caller::stack();
        if (event.kind == EventKind::Allocated && stack) births_[object] = stack;
        if (event.kind == EventKind::Freed) births_.erase(object);
        if (event.kind == EventKind::Arrived) stack = birth_of(event.device, event.piece.object);
        if (event.piece.size == 0) return;
        const auto add_as = [&](TraceEntry::Action action, uint64_t size) {
            add(entry(action, event.device, {0, event.piece.address, size, 0, event.piece.stream},
                      event.pool, stack));
        };
        switch (event.kind) {
            case EventKind::Allocated:
            case EventKind::Arrived:
                return add_as(TraceEntry::ALLOC, event.piece.requested);
            case EventKind::Freed:
            case EventKind::Left:
                add_as(TraceEntry::FREE_REQUESTED, event.piece.requested);
                return add_as(TraceEntry::FREE_COMPLETED, event.piece.requested);
            case EventKind::Mapped:
                return add_as(TraceEntry::SEGMENT_MAP, event.piece.size);
            case EventKind::Unmapped:
                return add_as(TraceEntry::SEGMENT_UNMAP, event.piece.size);
            case EventKind::SegmentAdded:
                return add_as(TraceEntry::SEGMENT_ALLOC, event.piece.size);
            case EventKind::SegmentRemoved:
                return add_as(TraceEntry::SEGMENT_FREE, event.piece.size);
        }
    }

    // Records an event that changes no memory.
    void note(TraceEntry::Action action, uint32_t device, const Piece& piece) {
        const std::lock_guard held(mutex_);
        add(entry(action, device, piece, {0, 0}, Caller::stack()));
    }

    void annotate(uint32_t device, const Piece& piece, const std::string& text) {
        const std::lock_guard held(mutex_);
        TraceEntry annotation =
            entry(annotation_action().value(), device, piece, {0, 0}, Caller::stack());
        set_metadata(annotation, text);
        add(std::move(annotation));
    }

    void annotate(DeviceIndex device,
                  const std::vector<std::pair<std::string, std::string>>& notes) {
        const std::lock_guard held(mutex_);
        Annotation annotation(device, 0);
        annotation.time_.t_ = microseconds();
        for (const auto& [name, value] : notes) annotation.recordUserMetadata(name, value);
        if (is_on_) append(annotations_, std::move(annotation));
    }

    Stack birth_of(uint32_t device, uint64_t object) {
        const std::lock_guard held(mutex_);
        const auto found = births_.find({device, object});
        return found == births_.end() ? nullptr : found->second;
    }

    void copy_to(stock::SnapshotInfo& snapshot) {
        const std::lock_guard held(mutex_);
        for (const auto& [device, events] : events_) {
            snapshot.device_traces.at(device).assign(events.begin(), events.end());
        }
        snapshot.external_annotations.assign(annotations_.begin(), annotations_.end());
    }

private:
    static time_t microseconds() {
        const auto now = std::chrono::system_clock::now().time_since_epoch();
        return std::chrono::duration_cast<std::chrono::microseconds>(now).count();
    }

    static std::optional<TraceEntry::Action> action_named(const std::string& name) {
        static const std::map<std::string, std::optional<TraceEntry::Action>> actions = {
            {"alloc", TraceEntry::ALLOC},
            {"free_requested", TraceEntry::FREE_REQUESTED},
            {"free_completed", TraceEntry::FREE_COMPLETED},
            {"segment_alloc", TraceEntry::SEGMENT_ALLOC},
            {"segment_free", TraceEntry::SEGMENT_FREE},
            {"segment_map", TraceEntry::SEGMENT_MAP},
            {"segment_unmap", TraceEntry::SEGMENT_UNMAP},
            {"snapshot", TraceEntry::SNAPSHOT},
            {"oom", TraceEntry::OOM},
            {"annotate", annotation_action()},
        };
        TORCH_CHECK(actions.count(name), "Unknown TraceEntry action: ", name);
        return actions.at(name);
    }

    TraceEntry entry(TraceEntry::Action action, uint32_t device, const Piece& piece, PoolId pool,
                     Stack stack) const {
        if (when_ < stock::RecordContext::ALLOC) stack = nullptr;
        TraceEntry entry(action, DeviceIndex(device), piece.address, piece.size,
                         static_cast<cudaStream_t>(pointer(piece.stream)), mempool_id(pool), 0,
                         std::move(stack),
                         compile_contexts.empty() ? "N/A" : compile_contexts.back());
        entry.time_.t_ = microseconds();
        set_metadata(entry, metadata);
        return entry;
    }

    void add(TraceEntry entry) {
        for (const auto& tracker : trackers_) tracker(entry);
        if (is_on_ && !skipped_.count(entry.action_))
            append(events_[entry.device_], std::move(entry));
    }

    template <class Entry>
    void append(std::deque<Entry>& entries, Entry entry) const {
        entries.push_back(std::move(entry));
        while (entries.size() > most_events_) entries.pop_front();
    }

    // Recursive, since a tracker may ask for a snapshot.
    std::recursive_mutex mutex_;
    std::atomic<bool> is_on_ = false;
    // Whether it has ever been on, or has a tracker.
    std::atomic<bool> is_wanted_ = false;
    std::atomic<stock::CreateContextFn> gather_ = nullptr;
    std::atomic<stock::RecordContext> when_ = stock::RecordContext::NEVER;
    size_t most_events_ = 1;
    std::set<std::optional<TraceEntry::Action>> skipped_;
    std::map<DeviceIndex, std::deque<TraceEntry>> events_;
    std::deque<Annotation> annotations_;
    // Where each live object was allocated, by its device and its id.
    std::map<std::pair<uint32_t, uint64_t>, Stack> births_;
    std::vector<stock::AllocatorTraceTracker> trackers_;
};

}  // namespace halomem
