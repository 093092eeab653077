// A pool of threads that share a loop with the caller. The caller never waits for one to wake, and idle ones soon
// sleep, so several processes can share few cores.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "simd.h"

class Pool {
public:
    const int threads;

    explicit Pool(int threads) : threads(threads) {
        for (int i = 1; i < threads; i++) workers.emplace_back([this] { serve(); });
    }

    ~Pool() {
        closing = true;
        wake();
        for (auto& worker : workers) worker.join();
    }

    // Calls body(first, last) on ranges that cover [0, count). One item takes about `cycles`.
    template <class Body>
    void run(int64_t count, int64_t cycles, const Body& body) {
        if (threads == 1 || count < 2 || count * cycles < MIN_PARALLEL_CYCLES) return body(int64_t(0), count);
        std::lock_guard<std::mutex> one_loop_at_a_time(running);
        loop = {count, &body, [](const void* body, int64_t first, int64_t last) { (*(const Body*)body)(first, last); }};
        unfinished = count;
        unclaimed = count;
        if (sleepers) wake();
        work();
        for (int spins = 1; unfinished; spins++) relax(spins);
    }

private:
    static constexpr int64_t MIN_PARALLEL_CYCLES = 10000;
    // A worker spins long enough to bridge the Python between two kernels, which is slow once weights have flushed the
    // caches.
    static constexpr std::chrono::microseconds SPIN_TIME{250};

    struct {
        int64_t count;
        const void* body;
        void (*call)(const void*, int64_t, int64_t);
    } loop{};
    alignas(64) std::atomic<int64_t> unclaimed{0};
    alignas(64) std::atomic<int64_t> unfinished{0};
    alignas(64) std::atomic<int> sleepers{0};
    std::atomic<bool> closing{false};
    std::mutex running, sleeping;
    std::condition_variable wakeup;
    std::vector<std::thread> workers;

    // Ranges start long, for streaming memory, and end short, so that all threads finish together.
    void work() {
        for (int64_t left = unclaimed; left > 0;) {
            int64_t share = std::max<int64_t>(1, left / (2 * threads));
            if (!unclaimed.compare_exchange_weak(left, left - share)) continue;
            loop.call(loop.body, loop.count - left, loop.count - left + share);  // The claim keeps `loop` alive.
            unfinished -= share;
            left = unclaimed;
        }
    }

    void serve() {
        while (!closing) {
            work();
            auto sleep_at = std::chrono::steady_clock::now() + SPIN_TIME;
            for (int spins = 1; !unclaimed && std::chrono::steady_clock::now() < sleep_at; spins++) relax(spins);
            if (unclaimed) continue;
            std::unique_lock<std::mutex> lock(sleeping);
            sleepers++;
            if (!unclaimed && !closing) wakeup.wait(lock);
            sleepers--;
        }
    }

    void wake() {
        sleeping.lock();  // A worker that saw no work is waiting by the time this is free.
        sleeping.unlock();
        wakeup.notify_all();
    }

    static void relax(int spins) {
        if (spins % 256 == 0) std::this_thread::yield();
#if defined(__x86_64__)
        __builtin_ia32_pause();
#endif
    }
};

EXPORT Pool* open_pool(int64_t threads) { return new Pool(threads); }
EXPORT void close_pool(Pool* pool) { delete pool; }
