#include "exchange.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>

#include "ops.h"
#include "spin.h"
#include "tasks.h"

namespace fl {

Exchange::Exchange(char* memory, size_t bytes, int ranks, int rank, Swap swap)
    : arrivals_(reinterpret_cast<Arrival*>(memory)),
      slots_(reinterpret_cast<float*>(arrivals_ + ranks)),
      slot_floats_((bytes - ranks * sizeof(Arrival)) / sizeof(float) / (2 * ranks)),
      ranks_(ranks),
      rank_(rank),
      swap_(std::move(swap)) {
  require(bytes > ranks * sizeof(Arrival) && rank < ranks, "the exchange has too little memory");
}

float* Exchange::slot(uint32_t round, int rank) const {
  return slots_ + (round % 2 * ranks_ + rank) * slot_floats_;
}

int Exchange::rows_in_a_round(int width) const {
  require(size_t(width) <= slot_floats_, "a row does not fit in the exchange");
  return int(slot_floats_ / width);
}

void Exchange::meet(size_t floats) {
  waiting_ = true;
  const uint32_t over = round_++;
  if (swap_) {
    swap_(over % 2, floats);
  } else {
    Arrival& own = arrivals_[rank_];
    own.rounds.store(round_);
    if (own.sleepers.load()) syscall(SYS_futex, &own.rounds, FUTEX_WAKE, INT_MAX, 0, 0, 0);
    for (Arrival* other = arrivals_; other < arrivals_ + ranks_; ++other) {
      const auto has_come = [&] { return other->rounds.load() != over; };
      if (has_come() || spin_until(has_come)) continue;
      ++other->sleepers;
      while (!has_come()) syscall(SYS_futex, &other->rounds, FUTEX_WAIT, over, 0, 0, 0);
      --other->sleepers;
    }
  }
  waiting_ = false;
}

void Exchange::sum(Device& device, Rows x, int rows, Rows out, bool add) {
  const int width = x.width, most = rows_in_a_round(width);
  for (int first = 0; first < rows; first += most) {
    const int count = std::min(most, rows - first);
    const uint32_t round = round_;
    each_row(device, count, width, [&](int row) {
      std::copy_n(row_of(x, first + row), width, slot(round, rank_) + size_t(row) * width);
      std::fill_n(row_of(x, first + row), width, 0.f);
    });
    meet(size_t(count) * width);
    each_row(device, count, ranks_ * width, [&](int row) {
      float* const to = row_of(out, first + row);
      if (!add) std::fill_n(to, width, 0.f);
      for (int rank = 0; rank < ranks_; ++rank) {
        const float* from = slot(round, rank) + size_t(row) * width;
        for (int c = 0; c < width; ++c) to[c] += from[c];
      }
    });
  }
}

void Exchange::gather(Device& device, Rows x, int rows, const std::vector<int>& ends) {
  require(int(ends.size()) == ranks_ && ends.back() <= x.width, "the shares do not fit the rows");
  int widest = ends[0];
  for (int rank = 1; rank < ranks_; ++rank) widest = std::max(widest, ends[rank] - ends[rank - 1]);
  const int most = rows_in_a_round(widest);
  for (int first = 0; first < rows; first += most) {
    const int count = std::min(most, rows - first);
    const uint32_t round = round_;
    const auto columns = [&](int row, int rank) { return row_of(x, first + row) + ends[rank - 1]; };
    const auto place = [&](int row, int rank) { return slot(round, rank) + size_t(row) * widest; };
    each_row(device, rank_ ? count : 0, widest, [&](int row) {
      std::copy_n(columns(row, rank_), ends[rank_] - ends[rank_ - 1], place(row, rank_));
    });
    meet(size_t(count) * widest);
    each_row(device, rank_ ? 0 : count, x.width, [&](int row) {
      for (int rank = 1; rank < ranks_; ++rank) {
        std::copy_n(place(row, rank), ends[rank] - ends[rank - 1], columns(row, rank));
      }
    });
  }
}

}  // namespace fl
