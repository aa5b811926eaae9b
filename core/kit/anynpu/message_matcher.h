// Matches a rank's receives with what its peers send, by sender and tag and in order, and keeps the
// messages that it has posted until they end. The owner moves the bytes. Header-only.
#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <tuple>
#include <utility>
#include <vector>

#include "anynpu/peer_errors.h"
#include "anynpu/process.h"

namespace anynpu {

// Heads everything that two ranks tell each other about messages.
struct MessageHeader {
  enum class Kind : int32_t {
    kWhole,   // a short message; its data follows
    kOffer,   // a long message, whose data waits until its receive accepts it
    kAccept,  // the answer to the offer `id`
    kOwner,   // no concern of the matcher's: the owner gives it a meaning
  };

  // How much data follows this header.
  [[nodiscard]] size_t payload_bytes() const { return kind == Kind::kOffer ? 0 : bytes; }

  Kind kind = Kind::kOwner;
  anynpu_dtype dtype = ANYNPU_UINT8;
  int64_t tag = 0;
  uint64_t id = 0;  // of the message, on its sender
  uint64_t bytes = 0;
};

struct PostedMessage {
  // Beyond the tags that users can name. A receive with this tag must be filled exactly.
  static constexpr int64_t kExactLengthTag = int64_t{1} << 32;

  [[nodiscard]] std::span<std::byte> data() const {
    return bytes_of(message.buffer, message.dtype);
  }
  // Of a send: it goes whole if it has at most `largest_whole` bytes, or else as an offer.
  [[nodiscard]] MessageHeader header(size_t largest_whole) const {
    using enum MessageHeader::Kind;
    return {data().size() <= largest_whole ? kWhole : kOffer, message.dtype, tag, id,
            data().size()};
  }

  Message message;  // once a receive is matched, its peer and count are the sender's
  int64_t tag;
  int64_t timeout_ms;
  std::function<void(int peer, std::exception_ptr error)> done;
  // As anynpu_completion's, for a receive that also waits elsewhere; null once it is matched here.
  std::function<bool()> claim;
  RunningClock::time_point deadline = deadline_after(timeout_ms);
  uint64_t id = 0;
};

// A callback that is due. The owner runs it once it holds no lock.
struct EndedMessage {
  void report() const { done(peer, error); }

  decltype(PostedMessage::done) done;
  int peer;
  std::exception_ptr error;
};

// Never waits, and is not thread-safe. A match that does not fit throws, and then fail_all() is
// due.
class MessageMatcher {
 public:
  // Called when a receive matches an offer. The owner fetches the data, and then calls finish().
  using AcceptOffer = std::function<void(PostedMessage& receive, uint64_t offer_id)>;

  MessageMatcher(const Place& place, AcceptOffer accept)
      : place_(place), accept_(std::move(accept)), counts_(place.size() + 1) {}

  // By id, so oldest first.
  [[nodiscard]] std::map<uint64_t, PostedMessage>& posted() { return posted_; }
  [[nodiscard]] size_t count() const { return posted_.size(); }
  // The posted messages that name this peer, which may be ANYNPU_ANY_SOURCE, or have matched it.
  [[nodiscard]] size_t count_for(int peer) const { return counts_[peer - ANYNPU_ANY_SOURCE]; }

  PostedMessage& add(PostedMessage posted) {
    ++counter(posted.message.peer);
    const uint64_t id = posted.id = next_id_++;
    return posted_.emplace_hint(posted_.end(), id, std::move(posted))->second;
  }

  // Gives an added receive the oldest message that came for it, or else lets it wait for one.
  void start_receive(PostedMessage& receive) {
    const int wanted = receive.message.peer;
    auto early = early_.end();
    for (int peer = 0; peer < place_.size() && !early_.empty(); ++peer) {
      if (wanted != peer && wanted != ANYNPU_ANY_SOURCE) continue;
      early = oldest(early_, receive.tag, peer, early);
    }
    if (early == early_.end()) {
      unmatched_.emplace(key_of(receive), &receive);
    } else if (claim(receive)) {
      const auto node = early_.extract(early);
      match(receive, std::get<1>(node.key()), node.mapped().header,
            [&](std::byte* to) { std::ranges::copy(node.mapped().payload, to); });
    }
  }

  // Takes a whole message or an offer from a peer. read(to) copies the data after the header.
  template <typename Read>
  void arrive(int peer, const MessageHeader& header, const Read& read) {
    while (true) {
      const auto named = oldest(unmatched_, header.tag, peer, unmatched_.end());
      const auto entry = oldest(unmatched_, header.tag, ANYNPU_ANY_SOURCE, named);
      if (entry == unmatched_.end()) break;
      PostedMessage& receive = *unmatched_.extract(entry).mapped();
      if (claim(receive)) return match(receive, peer, header, read);
    }
    EarlyMessage early{header, std::vector<std::byte>(header.payload_bytes())};
    read(early.payload.data());
    early_.emplace(MatchKey(header.tag, peer, next_id_++), std::move(early));
  }

  void finish(PostedMessage& posted, std::exception_ptr error = nullptr) {
    if (error) unmatched_.erase(key_of(posted));
    --counter(posted.message.peer);
    ended_.push_back({std::move(posted.done), posted.message.peer, std::move(error)});
    posted_.erase(uint64_t{posted.id});
  }
  // The error is copied whole, because its message may be read and freed on any thread.
  void finish(PostedMessage& posted, const Error& error) {
    finish(posted, std::make_exception_ptr(Error(error.status(), error.what())));
  }
  void finish_matched_elsewhere(PostedMessage& receive) {
    finish(receive, Error(ANYNPU_ABORTED, "the receive was matched elsewhere"));
  }
  void fail_all(const Error& error) {
    while (!posted_.empty()) finish(posted_.begin()->second, error);
  }
  std::vector<EndedMessage> take_ended() { return std::exchange(ended_, {}); }

 private:
  using MatchKey = std::tuple<int64_t, int, uint64_t>;  // tag, peer, order of posting or arrival

  // A whole message or an offer that came before its receive.
  struct EarlyMessage {
    MessageHeader header;
    std::vector<std::byte> payload;
  };

  static MatchKey key_of(const PostedMessage& receive) {
    return {receive.tag, receive.message.peer, receive.id};
  }
  size_t& counter(int peer) { return counts_[peer - ANYNPU_ANY_SOURCE]; }

  // The oldest entry with this tag and peer, or `best` if that is older.
  template <typename Map>
  static Map::iterator oldest(Map& map, int64_t tag, int peer, Map::iterator best) {
    const auto entry = map.lower_bound({tag, peer, 0});
    if (entry == map.end()) return best;
    const auto& [its_tag, its_peer, order] = entry->first;
    const bool is_older = best == map.end() || order < std::get<2>(best->first);
    return its_tag == tag && its_peer == peer && is_older ? entry : best;
  }

  // Whether the receive is still free to be matched here. If not, it ends.
  bool claim(PostedMessage& receive) {
    if (!receive.claim || std::exchange(receive.claim, nullptr)()) return true;
    finish_matched_elsewhere(receive);
    return false;
  }

  template <typename Read>
  void match(PostedMessage& receive, int peer, const MessageHeader& header, const Read& read) {
    Message& message = receive.message;
    --counter(std::exchange(message.peer, peer));
    ++counter(peer);
    check_fits(header.dtype, header.bytes, message, place_,
               /*must_fill=*/header.tag == PostedMessage::kExactLengthTag);
    message.buffer.count = header.bytes / size_of(header.dtype);
    if (header.kind == MessageHeader::Kind::kOffer) return accept_(receive, header.id);
    read(receive.data().data());
    finish(receive);
  }

  const Place& place_;
  AcceptOffer accept_;
  std::map<uint64_t, PostedMessage> posted_;
  std::vector<size_t> counts_;  // for ANYNPU_ANY_SOURCE, then for each rank
  std::map<MatchKey, PostedMessage*> unmatched_;
  std::map<MatchKey, EarlyMessage> early_;
  std::vector<EndedMessage> ended_;
  uint64_t next_id_ = 0;
};

}  // namespace anynpu
