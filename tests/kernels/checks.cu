// The device allocator against the real service. `checks [PART...]`

#include "harness.h"

// Counters in device memory.
enum Count { MADE, NULLS, WRONG, COUNTS };

HALOMEM_FN void count(u64* counts, Count which) { atomicAdd(counts + which, 1ull); }

// Mostly small, of every class and with odd sizes; one in `rare` is large.
HALOMEM_FN u64 any_size(u64 seed, u64 rare) {
    const u64 x = hash(seed);
    if (x % rare == 0) return 64 * KiB + 1 + (x >> 20) % ((x >> 12) % 2 ? 500 * KiB : 5 * MiB);
    return 4 + (x >> 20) % ((x >> 10) % 64 ? 16ull << x % 7 : 64 * KiB - 3);
}

// What the runtime's own kernels do on a GPU.
void recall_spares([[maybe_unused]] const OpenHeap& heap) {
#ifndef __CUDACC__
    run(512, [h = heap.handle()](u64) { halomem::detail::return_spares(h); });
#endif
}

void trim(const OpenHeap& heap) {
#ifndef __CUDACC__
    using namespace halomem::detail;
    const halomem::Heap h = heap.handle();
    run(CLASSES * MOST_SHARDS, [=](u64 i) { close_shard(h, i / MOST_SHARDS, i % MOST_SHARDS); });
    run(h.kept, [=](u64) {
        if (const u32 slab = take_reserved(h); slab != NONE) send_to_host(h, slab);
    });
#endif
    recall_spares(heap);
    OK(halomem_trim(heap, nullptr));
}

// With every block freed, every slab must find its way back.
void expect_empty(const OpenHeap& heap) {
    OK(halomem_check(heap));
    trim(heap);
    const halomem_stats stats = heap.stats();
    EXPECT(stats.slab_bytes, ==, 0);
    EXPECT(stats.block_bytes, ==, 0);
    EXPECT(stats.device_bytes + stats.host_bytes, <, stats.table_bytes + 32 * MiB);
}

void free_all(const OpenHeap& heap, void** blocks, u64 size) {
    const halomem::Heap h = heap.handle();
    run(size, [=] __device__(u64 i) { halomem::free(h, blocks[i]), blocks[i] = nullptr; });
}

// Each round fills the empty places, and then other threads check all and free three in four.
void tagged(u64 threads, u64 total, u64 reserve) {
    const OpenHeap heap("8GiB", "1GiB", reserving(reserve));
    const Array<void*> blocks(threads);
    const Array<u32> tags(threads);
    const Array<u64> counts(COUNTS);
    for (u64 round = 0; counts[MADE] < total && counts[NULLS] == 0; ++round) {
        const auto size = [=] __device__(u32 tag) {
            return tag / threads % 4 ? mixed_size(tag) : 4 + hash(tag) % 300;
        };
        queue(threads, [=, h = heap.handle(), blocks = blocks.data, tags = tags.data,
                        counts = counts.data] __device__(u64 i) {
            if (blocks[i]) return;
            tags[i] = u32(round * threads + i);
            blocks[i] = halomem::malloc(h, size(tags[i]));
            if (!blocks[i]) return count(counts, NULLS);
            count(counts, MADE);
            write_tag(blocks[i], size(tags[i]), tags[i]);
        });
        run(threads, [=, h = heap.handle(), blocks = blocks.data, tags = tags.data,
                      counts = counts.data] __device__(u64 thread) {
            const u64 i = (thread * (round % 2 ? 7919 : 1) + 45) % threads;
            if (blocks[i] && !has_tag(blocks[i], size(tags[i]), tags[i])) count(counts, WRONG);
            if (hash(round * threads + i + total) % 4)
                halomem::free(h, blocks[i]), blocks[i] = nullptr;
        });
    }
    std::printf("      %llu tagged allocations, %llu null, %llu overwritten\n", counts[MADE],
                counts[NULLS], counts[WRONG]);
    OK(halomem_check(heap));
    EXPECT(counts[NULLS] + counts[WRONG], ==, 0);
    free_all(heap, blocks.data, threads);
    expect_empty(heap);
}

// Threads allocate and free at once, from divergent code, and free each other's blocks.
void churn(const char* budget, u64 reserve, u64 threads, u64 places) {
    halomem_options options = reserving(reserve);
    options.checked = reserve > 0;
    const OpenHeap heap(budget, "4GiB", options);
    const Array<void*> shelf(places);
    const Array<u64> counts(COUNTS);
    run(
        threads,
        [=, h = heap.handle(), shelf = shelf.data, counts = counts.data] __device__(u64 i) {
            for (u64 turn = 0; turn < 1 + hash(i) % 7; ++turn) {
                const u32 tag = u32(i * 8 + turn);
                void* mine = tag % 3 ? halomem::malloc(h, any_size(tag, 500))
                                     : halomem::malloc(h, any_size(tag, 500) + 16);
                if (!mine) return count(counts, NULLS);
                write_tag(mine, any_size(tag, 500), tag);
                __threadfence();
                void* theirs = (void*)atomicExch((u64*)shelf + hash(tag) % places, u64(mine));
                __threadfence();
                if (!theirs) continue;
                const u32 their_tag = *static_cast<u32*>(theirs);
                if (!has_tag(theirs, any_size(their_tag, 500), their_tag)) count(counts, WRONG);
                if (halomem::free(h, theirs) != Reason::None) count(counts, WRONG);
            }
        },
        true);
    OK(halomem_check(heap));
    EXPECT(counts[NULLS], ==, 0);
    EXPECT(counts[WRONG], ==, 0);
    free_all(heap, shelf.data, places);
    expect_empty(heap);
}

void churn_everywhere() {
    churn("8GiB", 0, ON_GPU ? 300000 : 6000, ON_GPU ? 50000 : 1000);
    churn("2GiB", 64 * MiB, ON_GPU ? 300000 : 6000, 16);
}

// Gives each empty place a block of `size`, if it can. Returns how many it could not.
u64 fill(const OpenHeap& heap, void** blocks, u64 places, u64 size, Reason expected) {
    const Array<u64> counts(COUNTS);
    run(places, [=, h = heap.handle(), counts = counts.data] __device__(u64 i) {
        if (blocks[i]) return;
        Reason why;
        blocks[i] = halomem::malloc(h, size, &why);
        if (!blocks[i]) count(counts, NULLS);
        if (why != (blocks[i] ? Reason::None : expected)) count(counts, WRONG);
    });
    EXPECT(counts[WRONG], ==, 0);
    return counts[NULLS];
}

// More slabs of one class open at once than its ring of openings holds.
void laps() {
    const OpenHeap heap("1GiB", "0");
    const u64 places = 12000;
    const Array<void*> blocks(places);
    for (int round = 0; round < 2; ++round) {
        EXPECT(fill(heap, blocks.data, places, 64 * KiB, Reason::None), ==, 0);
        std::vector<char*> sorted(places);
        copy_bytes(sorted.data(), blocks.data, places * sizeof(void*));
        std::sort(sorted.begin(), sorted.end());
        for (u64 i = 1; i < places; ++i) EXPECT(sorted[i] - sorted[i - 1], >=, 64 * KiB);
        free_all(heap, blocks.data, places);
    }
    expect_empty(heap);
}

void full() {
    const OpenHeap heap("32MiB", "0");
    const u64 places = 10000;
    const Array<void*> blocks(places);
    // While it runs out, a thread may miss the last slab that another is just opening.
    fill(heap, blocks.data, places, 4096, Reason::Full);
    const u64 refused = fill(heap, blocks.data, places, 4096, Reason::Full);
    EXPECT(places - refused, ==, (32 * MiB - heap.stats().table_bytes) / MiB * 255);
    EXPECT(halomem_check(heap), ==, HALOMEM_FULL);
    void* large;
    EXPECT(halomem_malloc(heap, MiB, &large), ==, HALOMEM_FULL);

    // A single freed slot is found again.
    u64 index = 0;
    while (!blocks[index]) ++index;
    void* const one = blocks[index];
    free_all(heap, blocks.data + index, 1);
    EXPECT(fill(heap, blocks.data + index, 1, 4000, Reason::None), ==, 0);
    EXPECT(blocks[index], ==, one);

    // Empty slabs serve another size, and then the host.
    free_all(heap, blocks.data, places);
    EXPECT(fill(heap, blocks.data, places, 2048, Reason::None), ==, 0);
    free_all(heap, blocks.data, places);
    recall_spares(heap);
    OK(halomem_malloc(heap, 24 * MiB, &large));
    run(1, [=, h = heap.handle()] __device__(u64) { halomem::free(h, large); });
    for (const u64 size : {33 * MiB, 1ull << 52, ~0ull})
        EXPECT(fill(heap, blocks.data, 3, size, Reason::Full), ==, 3);
    EXPECT(halomem_check(heap), ==, HALOMEM_FULL);
    expect_empty(heap);
}

// Once the heap has grown, kernels no longer ask the host, until a large block needs the room.
void spares() {
    const OpenHeap heap("256MiB", "256MiB");
    const u64 places = 50000;
    const Array<void*> blocks(places);
    for (const u64 size : {4 * KiB, 128 * KiB, 256 * KiB, 448 * KiB}) {
        const u64 count = 150 * MiB / size;
        u64 requests = 0;
        for (int round = 0; round < 3; ++round) {
            EXPECT(fill(heap, blocks.data, count, size, Reason::None), ==, 0);
            free_all(heap, blocks.data, count);
            if (round == 0) requests = heap.stats().requests;
        }
        EXPECT(heap.stats().requests - requests, <=, 2);
    }
    EXPECT(heap.stats().slab_bytes, >=, 200 * MiB);
    EXPECT(heap.stats().host_bytes, ==, 0);
    EXPECT(fill(heap, blocks.data, 40, 5 * MiB, Reason::None), ==, 0);
    EXPECT(heap.stats().host_bytes, ==, 0);

    // Slabs in the host's memory are not kept.
    EXPECT(fill(heap, blocks.data + 100, 30000, 4 * KiB, Reason::None), ==, 0);
    EXPECT(heap.stats().host_bytes, >, 60 * MiB);
    free_all(heap, blocks.data + 100, 30000);
    EXPECT(heap.stats().slab_bytes, <, 60 * MiB);
    free_all(heap, blocks.data, 100);
    expect_empty(heap);
}

// Blocks of a few MiB are served on the device too, but never waste the last of the budget.
void runs() {
    for (const u64 reserve : {0ull, 400 * MiB}) {
        const OpenHeap heap("1GiB", "0", reserving(reserve));
        const u64 places = 100;
        const Array<void*> blocks(places);
        for (const u64 size : {4 * MiB, 3 * MiB, MiB + 1, 448 * KiB + 1}) {
            const u64 requests = heap.stats().requests, count = reserve ? places - 2 : places;
            EXPECT(fill(heap, blocks.data, count, size, Reason::None), ==, 0);
            std::vector<char*> sorted(count);
            copy_bytes(sorted.data(), blocks.data, count * sizeof(void*));
            std::sort(sorted.begin(), sorted.end());
            for (u64 i = 1; i < count; ++i) EXPECT(sorted[i] - sorted[i - 1], >=, size);
            // Over the place where a slab keeps its own records.
            run(count, [=, blocks = blocks.data] __device__(u64 i) {
                for (u64 at = 0; at < 64; ++at) static_cast<char*>(blocks[i])[size - 1 - at] = 0;
            });
            free_all(heap, blocks.data, count);
            if (reserve || size < 4 * MiB) EXPECT(heap.stats().requests - requests, <=, 2);
        }
        expect_empty(heap);
    }
    const OpenHeap heap("256MiB", "0");
    const Array<void*> blocks(600);
    fill(heap, blocks.data, 600, 512 * KiB, Reason::Full);
    EXPECT(600 - fill(heap, blocks.data, 600, 512 * KiB, Reason::Full), >=, 370);
    EXPECT(halomem_check(heap), ==, HALOMEM_FULL);
    free_all(heap, blocks.data, 600);
    expect_empty(heap);
}

// Frees that find every box taken reach the host all the same, for more than a lap of their queue.
void late_frees() {
    halomem_options options = {};
    options.timeout_us = 1000;
    const OpenHeap heap("64MiB", "0", options);
    const u64 places = 3000;
    const Array<void*> blocks(places);
    const auto flip_boxes = [&] {
        run(halomem::detail::BOXES, [h = heap.handle()] __device__(u64 box) {
            halomem::detail::control(h).boxes[box] ^= halomem::detail::BUSY;
        });
    };
    for (int round = 0; round < 4; ++round) {
        std::vector<void*> made(places);
        for (void*& block : made) OK(halomem_malloc(heap, 512, &block));
        copy_bytes(blocks.data, made.data(), places * sizeof(void*));
        flip_boxes();
        free_all(heap, blocks.data, places);
        flip_boxes();
        EXPECT(heap.stats().block_bytes + heap.stats().requests, ==, 0);
    }
    expect_empty(heap);
}

// The lanes of one warp use different heaps in one call.
void two_heaps() {
    const OpenHeap even("16MiB", "0"), odd("16MiB", "0");
    const Array<u64> counts(COUNTS);
    run(1000, [a = even.handle(), b = odd.handle(), counts = counts.data] __device__(u64 i) {
        const halomem::Heap h = i % 2 ? b : a;
        void* block = halomem::malloc(h, 32);
        if (!block || halomem::free(h, block) != Reason::None) count(counts, WRONG);
    });
    EXPECT(counts[WRONG], ==, 0);
    expect_empty(even), expect_empty(odd);
}

void host_frees() {
    const OpenHeap heap("64MiB", "0");
    const Array<void*> blocks(2);
    EXPECT(fill(heap, blocks.data, 1, 5 * MiB, Reason::None), ==, 0);
    OK(halomem_free(heap, blocks[0], nullptr));
    EXPECT(halomem_free(heap, blocks[0], nullptr), ==, HALOMEM_DOUBLE_FREE);
    if (ON_GPU) {
        EXPECT(fill(heap, blocks.data, 2, 4, Reason::None), ==, 0);
        OK(halomem_free(heap, blocks[1], nullptr));
    } else {
        std::puts("      skipped: the host's free of a small block, which needs a GPU");
    }
    finish();
    expect_empty(heap);
}

// One block larger than the budget, whose hot end then moves to the device; and slabs on the host.
void tiers(halomem_options options) {
    const OpenHeap heap("64MiB", "192MiB", options);
    const u64 size = 128 * MiB, step = ON_GPU ? 64 : 16 * KiB, places = 2000;
    const Array<void*> blocks(1 + places);
    const Array<u64> counts(COUNTS);
    EXPECT(fill(heap, blocks.data, 1, size, Reason::None), ==, 0);
    char* const block = static_cast<char*>(blocks[0]);
    EXPECT(heap.stats().device_bytes, ==, 64 * MiB);
    EXPECT(heap.stats().host_bytes, >=, 64 * MiB);
    run(size / step, [=] __device__(u64 i) { *(u64*)(block + i * step) = hash(i); });
    for (const u64 expected : {32 * MiB, 0ull}) {
        const u64 before = heap.stats().bytes_moved;
        run(64 * 1024, [=, h = heap.handle()] __device__(u64 i) {
            for (u64 j = 0; j < 4; ++j)
                halomem::touch(h, block + size - 1 - hash(i * 4 + j) % (16 * MiB));
        });
        OK(halomem_rebalance(heap, nullptr));
        EXPECT(heap.stats().bytes_moved - before, ==, expected);
    }
    run(size / step, [=, counts = counts.data] __device__(u64 i) {
        if (*(u64*)(block + i * step) != hash(i)) count(counts, WRONG);
    });
    EXPECT(counts[WRONG], ==, 0);
    for (int round = 0; round < 2; ++round) {
        EXPECT(fill(heap, blocks.data + 1, places, 1000, Reason::None), ==, 0);
        run(places, [=, blocks = blocks.data + 1] __device__(u64 i) {
            write_tag(blocks[i], 1000, u32(i));
        });
        run(places, [=, h = heap.handle(), blocks = blocks.data + 1,
                     counts = counts.data] __device__(u64 i) {
            if (!has_tag(blocks[i], 1000, u32(i))) count(counts, WRONG);
            if (i % 3) halomem::free(h, blocks[i]), blocks[i] = nullptr;
        });
    }
    EXPECT(counts[WRONG], ==, 0);
    std::vector<char> copy(size);
    OK(halomem_read(heap, copy.data(), block, size, nullptr));
    for (u64 i = 0; i < size / step; i += 61) EXPECT(*(u64*)&copy[i * step], ==, hash(i));
    if (ON_GPU) {
        // Plain copies, which start in pages of either tier and cross into the other's.
        std::vector<char> again(size);
        for (u64 start = 0; start < size; start += 16 * MiB) {
            copy_bytes(block + start, &copy[start], size - start);
            copy_bytes(&again[start], block + start, size - start);
        }
        EXPECT(again == copy, ==, true);
    }
    free_all(heap, blocks.data, 1 + places);
    expect_empty(heap);
}

// The same, with both ends of each move read back and compared.
void verified_tiers() {
    const TemporaryFile config("runtime.verify = true\n");
    halomem_options options = {};
    options.config = config.path.c_str();
    tiers(options);
}

void stopped() {
    const OpenHeap heap("64MiB", "0", reserving(8 * MiB));
    const u64 places = 5000;
    const Array<void*> blocks(places);
    OK(halomem_stop(heap));
    const double began = seconds();
    EXPECT(fill(heap, blocks.data, places, 5 * MiB, Reason::Stopped), ==, places);
    const u64 reserved_slots = (8 * MiB - heap.stats().table_bytes) / MiB * 255;
    fill(heap, blocks.data, places, 4096, Reason::Stopped);
    EXPECT(fill(heap, blocks.data, places, 4096, Reason::Stopped), ==, places - reserved_slots);
    EXPECT(seconds() - began, <, 20);
    EXPECT(halomem_check(heap), ==, HALOMEM_STOPPED);
}

// Many give up, before and after the service has seen them. None of that may leak.
void timeouts() {
    u64 cancelled = 0;
    for (const u64 timeout_us : {1, 30, 1000, 10000}) {
        halomem_options options = {};
        options.timeout_us = timeout_us;
        const OpenHeap heap("8GiB", "0", options);
        const u64 places = 400;
        const Array<void*> large(places), medium(places), small(places);
        const u64 granted = places - fill(heap, large.data, places, 5 * MiB, Reason::Timeout);
        EXPECT(heap.stats().block_bytes, ==, granted * 5 * MiB);
        fill(heap, medium.data, places, 2 * MiB, Reason::Timeout);
        free_all(heap, medium.data, places);
        fill(heap, small.data, places, 60000, Reason::Timeout);
        cancelled += heap.stats().cancelled;
        for (u64 i = 0; i < places; ++i) OK(halomem_free(heap, large[i], nullptr));
        free_all(heap, small.data, places);
        const halomem_status status = halomem_check(heap);
        if (status != HALOMEM_OK) EXPECT(status, ==, HALOMEM_TIMEOUT);
        expect_empty(heap);
    }
    EXPECT(cancelled, >, 0);
}

// How many of `threads` that free `block` at once are told `expected`.
u64 freeing(const OpenHeap& heap, const void* block, Reason expected, u64 threads = 1) {
    const Array<u64> counts(COUNTS);
    run(threads, [=, h = heap.handle(), counts = counts.data] __device__(u64) {
        if (halomem::free(h, block) == expected) count(counts, MADE);
    });
    return counts[MADE];
}

void wrong_frees() {
    halomem_options options = {};
    options.checked = 1;
    const OpenHeap heap("64MiB", "0", options);
    const Array<void*> blocks(3);
    fill(heap, blocks.data, 1, 48, Reason::None);
    fill(heap, blocks.data, 2, 5 * MiB, Reason::None);
    fill(heap, blocks.data, 3, 2 * MiB, Reason::None);
    char *const small = static_cast<char*>(blocks[0]), *const large = static_cast<char*>(blocks[1]);
    char* const medium = static_cast<char*>(blocks[2]);
    const void* foreign[] = {blocks.data,     small + 16,          small + 48,
                             small + 9 * MiB, medium + 16,         medium + MiB,
                             large + 512,     large + 5 * MiB + 1, heap.handle().base};
    for (const void* block : foreign) {
        EXPECT(freeing(heap, block, Reason::ForeignFree), ==, 1);
        EXPECT(halomem_check(heap), ==, HALOMEM_FOREIGN_FREE);
    }
    for (const void* block : {small, medium, large}) {
        EXPECT(freeing(heap, block, Reason::DoubleFree, 100), ==, 99);
        EXPECT(halomem_check(heap), ==, HALOMEM_DOUBLE_FREE);
    }
    EXPECT(freeing(heap, nullptr, Reason::None), ==, 1);
    expect_empty(heap);
    EXPECT(freeing(heap, small, Reason::DoubleFree), ==, 1);

    halomem::Heap blank = {};
    const Array<u64> counts(COUNTS);
    run(1, [=, counts = counts.data] __device__(u64) {
        Reason why;
        if (!halomem::malloc(blank, 8, &why) && why == Reason::BadHandle) count(counts, MADE);
    });
    EXPECT(counts[MADE], ==, 1);
}

void wrong_arguments() {
    halomem_heap* heap;
    halomem_options options = {};
    options.budget = "lots";
    EXPECT(halomem_open(&options, &heap), ==, HALOMEM_INVALID);
    EXPECT(heap, ==, nullptr);
    EXPECT(std::strstr(halomem_last_error(), "lots"), !=, nullptr);
    options.budget = "16MiB", options.host_budget = "0";
    for (const u64 reserve : {32 * MiB, ~0ull}) {
        options.reserve = reserve;
        EXPECT(halomem_open(&options, &heap), ==, HALOMEM_FULL);
    }
    EXPECT(halomem_open(nullptr, nullptr), ==, HALOMEM_INVALID);
    EXPECT(halomem_check(nullptr), ==, HALOMEM_INVALID);
    halomem_close(nullptr);
    const OpenHeap open("16MiB", "0");
    void* block = &options;
    EXPECT(halomem_malloc(open, ~0ull, &block), ==, HALOMEM_FULL);
    EXPECT(block, ==, nullptr);
    EXPECT(halomem_free(open, &options, nullptr), ==, HALOMEM_FOREIGN_FREE);
    EXPECT(halomem_prepare(open, nullptr), ==, HALOMEM_INVALID);
    EXPECT(halomem_write(open, &options, &options, 8, nullptr), ==, HALOMEM_INVALID);
    OK(halomem_touch(open, &options, ~0ull, 1));
}

// Captures a chain in which each link is one more than the last, which is freed then.
struct Chain {
    static constexpr u64 LINKS = 6, BYTES = 4 * MiB;
    u64* links[LINKS];
    Graph graph;

    Chain(const OpenHeap& heap, u64 pool, u64* total) {
        OK(halomem_begin_capture(heap, pool));
        EXPECT(halomem_begin_capture(heap, pool), ==, HALOMEM_INVALID);
        graph.begin();
        for (u64 i = 0; i < LINKS; ++i) {
            OK(halomem_malloc_async(heap, BYTES, graph.stream,
                                    reinterpret_cast<void**>(links + i)));
            extend(i ? links[i - 1] : total, links[i]);
            if (i) OK(halomem_free(heap, links[i - 1], graph.stream));
        }
        extend(links[LINKS - 1], total);
        OK(halomem_free(heap, links[LINKS - 1], graph.stream));
        graph.end();
        OK(halomem_end_capture(heap));
    }

    void extend(const u64* from, u64* to) {
        graph.add([=] __device__(u64) { *to = *from + 1; });
    }
};

void graphs() {
    const OpenHeap heap("64MiB", "0");
    const Array<u64> total(1);
    const Chain first(heap, 7, total.data), second(heap, 7, total.data);
    EXPECT(first.links[2], ==, first.links[0]);
    EXPECT(second.links[0] == first.links[0] || second.links[0] == first.links[1], ==, true);

    // The rest of the budget, which must not overlap the pool.
    const auto take_the_rest = [&] {
        std::vector<void*> blocks;
        for (void* block; !halomem_malloc_async(heap, Chain::BYTES, nullptr, &block);) {
            blocks.push_back(block);
        }
        return blocks;
    };
    const std::vector<void*> beside = take_the_rest();
    for (int round = 0; round < 3; ++round) first.graph.launch(), second.graph.launch();
    EXPECT(total[0], ==, 6 * (Chain::LINKS + 1));
    for (void* block : beside) {
        EXPECT(block != first.links[0] && block != first.links[1], ==, true);
    }
    OK(halomem_release_graph(heap, 7));
    EXPECT(take_the_rest().size(), ==, 0);
    OK(halomem_release_graph(heap, 7));
    EXPECT(take_the_rest().size(), ==, 2);
    EXPECT(halomem_release_graph(heap, 7), ==, HALOMEM_INVALID);
    OK(halomem_free(heap, beside[0], nullptr));
    EXPECT(halomem_free(heap, beside[0], nullptr), ==, HALOMEM_FOREIGN_FREE);
}

int main(int argc, char** argv) {
    return run_parts(
        argc, argv,
        {
            {"full", full},
            {"spares", spares},
            {"runs", runs},
            {"late-frees", late_frees},
            {"two-heaps", two_heaps},
            {"host-frees", host_frees},
            {"wrong-frees", wrong_frees},
            {"wrong-arguments", wrong_arguments},
            {"graphs", graphs},
            {"laps", laps},
            {"churn", churn_everywhere},
            {"tiers", [] { tiers({}); }},
            {"verified-tiers", verified_tiers},
            {"stopped", stopped},
            {"timeouts", timeouts},
            {"tagged", [] { ON_GPU ? tagged(1 << 20, 100000000, 0) : tagged(1 << 14, 100000, 0); }},
            // For compute-sanitizer, which may not know of pages that are mapped while a kernel
            // runs.
            {"small", [] { tagged(1 << 12, 20000, 512 * MiB); }, false},
        });
}
