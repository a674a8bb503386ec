#include "server/banks/bank_store.h"

#include <spdlog/spdlog.h>

#include <random>
#include <thread>

#include "gmock/gmock.h"
#include "narrowcast/element_error.h"

namespace narrowcast::server {
namespace {

constexpr int64_t kBankBytes = BankStore::kMinBytes;

struct EmptyBank : Bank {
  EmptyBank() : Bank(Layout::Create("mxfp8", {1, 32}).value()) {}
};

class BankStoreTest : public testing::Test {
 protected:
  BankStoreTest() { spdlog::set_level(spdlog::level::warn); }

  absl::StatusOr<BankStore::Handle> AddBank(const std::string& id, int64_t bytes = kBankBytes) {
    return store_.Add(id, bytes, [&] {
      ++load_count_;
      std::this_thread::yield();
      return std::make_unique<EmptyBank>();
    });
  }

  std::string ListIds(std::string_view after_id = "", size_t limit = 100) const {
    std::string ids;
    for (const auto& bank : store_.List(after_id, limit)) ids += bank->id;
    return ids;
  }

  void FillStore() {
    for (const char* id : {"a", "b", "c"}) ASSERT_TRUE(AddBank(id).ok());
  }

  BankStore store_{3 * kBankBytes};
  std::atomic<int> load_count_ = 0;
};

TEST_F(BankStoreTest, EvictsLeastRecentlyUsedBank) {
  FillStore();
  EXPECT_TRUE(store_.Find("a").ok());
  EXPECT_TRUE(AddBank("d").ok());
  EXPECT_EQ(ListIds(), "acd");
  EXPECT_TRUE(AddBank("e", 2 * kBankBytes).ok());
  EXPECT_EQ(ListIds(), "de");
  EXPECT_TRUE(absl::IsNotFound(store_.Find("a").status()));
}

TEST_F(BankStoreTest, KeepsBankInUseAndEvictsNothingOnFailure) {
  const BankStore::Handle handle = AddBank("a").value();
  FillStore();
  EXPECT_TRUE(IsBusy(AddBank("d", 3 * kBankBytes).status()));
  EXPECT_EQ(ListIds(), "abc");
  EXPECT_TRUE(AddBank("d", 2 * kBankBytes).ok());
  EXPECT_EQ(ListIds(), "ad");
}

TEST_F(BankStoreTest, RejectsOversizedBankAsNonRetryable) {
  FillStore();
  const absl::Status status = AddBank("d", 3 * kBankBytes + 1).status();
  EXPECT_TRUE(absl::IsResourceExhausted(status) && !IsBusy(status));
  EXPECT_EQ(ListIds(), "abc");
}

TEST_F(BankStoreTest, ChargesDroppedBankUntilHandleIsReleased) {
  BankStore::Handle handle = AddBank("a").value();
  EXPECT_TRUE(store_.Drop("a").ok());
  EXPECT_TRUE(absl::IsNotFound(store_.Drop("a")));
  EXPECT_EQ(store_.used_bytes(), kBankBytes);
  handle.reset();
  EXPECT_EQ(store_.used_bytes(), 0);
}

TEST_F(BankStoreTest, FailedLoadReleasesCapacity) {
  EXPECT_FALSE(store_.Add("a", kBankBytes, [] { return absl::InvalidArgumentError("NaN"); }).ok());
  EXPECT_EQ(store_.used_bytes(), 0);
  EXPECT_TRUE(AddBank("a").ok());
}

TEST_F(BankStoreTest, ChargesMinimumSizeAndPaginatesList) {
  for (const char* id : {"z", "c", "b", "a"}) ASSERT_TRUE(AddBank(id, 1).ok());
  EXPECT_EQ(ListIds("", 2), "ab");
  EXPECT_EQ(ListIds("b", 2), "c");
}

TEST_F(BankStoreTest, ConcurrentAddsLoadOnce) {
  {
    std::vector<std::jthread> threads(8);
    for (auto& thread : threads) thread = std::jthread([&] { EXPECT_TRUE(AddBank("a").ok()); });
  }
  EXPECT_EQ(load_count_, 1);
}

TEST_F(BankStoreTest, ConcurrentAddsAndDropsStayWithinCapacity) {
  const auto add_and_drop_banks = [&](uint32_t seed) {
    std::mt19937 random(seed);
    for (int i = 0; i < 2000; ++i) {
      const std::string id(1, static_cast<char>('a' + random() % 6));
      const auto bank = AddBank(id);
      EXPECT_TRUE(bank.ok() ? (*bank)->id == id && (*bank)->weights() : IsBusy(bank.status()));
      if (random() % 4 == 0) store_.Drop(id).IgnoreError();
      EXPECT_LE(store_.used_bytes(), 3 * kBankBytes);
    }
  };
  {
    const std::jthread threads[] = {
        std::jthread(add_and_drop_banks, 1), std::jthread(add_and_drop_banks, 2),
        std::jthread(add_and_drop_banks, 3), std::jthread(add_and_drop_banks, 4)};
  }
  EXPECT_EQ(store_.used_bytes(), kBankBytes * std::ssize(ListIds()));
}

}  // namespace
}  // namespace narrowcast::server
