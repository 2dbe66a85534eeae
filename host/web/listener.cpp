#include "web/listener.h"

#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/core/tcp_stream.hpp>
#include <boost/beast/http.hpp>
#include <curl/curl.h>
#include <zlib.h>

#include <algorithm>
#include <fstream>
#include <mutex>
#include <regex>
#include <thread>

#include "util/json.h"
#include "util/text.h"

namespace gesso::web {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using boost::system::error_code;
using std::chrono::seconds;
using Tcp = asio::ip::tcp;

constexpr uint32_t largest_head = 32 << 10;
constexpr seconds time_for_head{10}, patience{30};
constexpr int threads = 16;
constexpr uint64_t piece_size = 1 << 16;

std::string unescaped(std::string_view text) {
  if (text.empty()) return "";
  int size = 0;
  const std::unique_ptr<char, decltype(&curl_free)> bytes(
      curl_easy_unescape(nullptr, text.data(), static_cast<int>(text.size()), &size), &curl_free);
  return {bytes.get(), static_cast<size_t>(size)};
}

Head head_of(const http::request_parser<http::string_body>& parser) {
  const auto& request = parser.get();
  const std::string target(request.target());
  const size_t mark = std::min(target.find('?'), target.size());
  Head head{.method = std::string(request.method_string()),
            .path = unescaped(target.substr(0, mark)),
            .body_size = parser.content_length().value_or(0)};
  for (std::string pair : split(target.substr(std::min(mark + 1, target.size())), "&")) {
    std::ranges::replace(pair, '+', ' ');
    const size_t sign = std::min(pair.find('='), pair.size());
    head.query.emplace(unescaped(pair.substr(0, sign)), unescaped(pair.substr(std::min(sign + 1, pair.size()))));
  }
  for (const auto& field : request)
    head.headers.emplace(ascii_lowercase(std::string(field.name_string())), std::string(field.value()));
  return head;
}

std::string gzipped(std::string text) {
  z_stream stream{.next_in = reinterpret_cast<Bytef*>(text.data()), .avail_in = static_cast<uInt>(text.size())};
  constexpr int with_gzip_header = MAX_WBITS + 16;
  if (deflateInit2(&stream, Z_DEFAULT_COMPRESSION, Z_DEFLATED, with_gzip_header, MAX_MEM_LEVEL, Z_DEFAULT_STRATEGY) !=
      0)
    throw std::bad_alloc();
  std::string packed(deflateBound(&stream, text.size()), '\0');
  stream.next_out = reinterpret_cast<Bytef*>(packed.data());
  stream.avail_out = packed.size();
  deflate(&stream, Z_FINISH);
  packed.resize(stream.total_out);
  deflateEnd(&stream);
  return packed;
}

struct Span {
  uint64_t first = 0, end = 0;
};

/// A download that broke off goes on with a Range. One that is not understood gets the whole file, as HTTP allows.
Span span_to_send(const Head& head, Response& response) {
  const uint64_t size = fs::file_size(response.reply.file);
  const std::string range = head.header("range").substr(0, 64);
  std::smatch match;
  if (!std::regex_match(range, match, std::regex(R"(bytes=(\d{1,18})-(\d{0,18})|bytes=-(\d{1,18}))"))) return {0, size};
  const auto up_to_size = [&](int group, int more) {
    return std::min<uint64_t>(size, std::stoull(match[group]) + more);
  };
  const Span span = match[3].matched ? Span{size - up_to_size(3, 0), size}
                                     : Span{up_to_size(1, 0), match.length(2) > 0 ? up_to_size(2, 1) : size};
  if (span.first >= span.end) throw Refusal(416, concat("That range is outside the file's ", size, " bytes."));
  response.reply.status = 206;
  response.headers["Content-Range"] = concat("bytes ", span.first, "-", span.end - 1, "/", size);
  return span;
}

class Connection {
 public:
  Tcp::socket& socket() { return stream_.socket(); }

  void answer(const Headers& headers, const Handler& handler) {
    Head head;
    Response response;
    Span span;
    const auto refuse = [&](int status, const char* message) {
      response = {.reply = {.status = status, .body = to_text({{"error", message}})}};
    };
    try {
      head = read_head();
      response = handler(head, [&] { return read_body(head); });
      if (!response.reply.file.empty()) span = span_to_send(head, response);
    } catch (const Refusal& refusal) {
      refuse(refusal.status, refusal.what());
    } catch (const std::exception& error) {
      refuse(400, error.what());
    }
    response.headers.insert(headers.begin(), headers.end());
    send(head, std::move(response), span);
    drain();
  }

 private:
  /// Only Beast's asynchronous calls have time limits. This starts one, and returns whether it succeeded in time.
  bool await(const auto& start) {
    error_code result;
    start([&](const error_code& error, size_t /*bytes*/) { result = error; });
    context_.restart();
    context_.run();
    return !result;
  }

  Head read_head() {
    parser_.header_limit(largest_head);
    parser_.body_limit(std::numeric_limits<uint64_t>::max());
    stream_.expires_after(time_for_head);
    if (!await([&](auto done) { http::async_read_header(stream_, buffer_, parser_, done); }))
      throw Refusal(400, concat("The request is not HTTP, or its head is larger than ", largest_head >> 10, " KiB."));
    return head_of(parser_);
  }

  std::string read_body(const Head& head) {
    if (ascii_lowercase(head.header("expect")) == "100-continue") write("HTTP/1.1 100 Continue\r\n\r\n");
    buffer_.reserve(piece_size);
    while (!parser_.is_done()) {
      stream_.expires_after(patience);
      if (!await([&](auto done) { http::async_read_some(stream_, buffer_, parser_, done); }))
        throw Refusal(400, "The request broke off.");
    }
    return std::move(parser_.get().body());
  }

  bool write(std::string_view bytes) {
    for (; !bytes.empty(); bytes.remove_prefix(std::min(piece_size, bytes.size()))) {
      stream_.expires_after(patience);
      if (!await([&](auto done) { asio::async_write(stream_, asio::buffer(bytes, piece_size), done); })) return false;
    }
    return true;
  }

  void send(const Head& head, Response response, Span span) {
    Reply& reply = response.reply;
    if (reply.file.empty() && reply.type != "image/png" &&
        head.header("accept-encoding").find("gzip") != std::string::npos) {
      reply.body = gzipped(std::move(reply.body));
      response.headers["Content-Encoding"] = "gzip";
    }
    http::response<http::empty_body> message;
    message.result(reply.status);
    message.keep_alive(false);
    message.set(http::field::content_type, reply.type);
    message.content_length(reply.body.size() + span.end - span.first);
    for (const auto& [name, value] : response.headers) message.set(name, value);
    if (!write(concat(message.base())) || head.method == "HEAD" || !write(reply.body) || reply.file.empty()) return;

    std::ifstream file(reply.file, std::ios::binary);
    file.seekg(static_cast<std::streamoff>(span.first));
    for (std::string piece; span.first < span.end; span.first += piece.size()) {
      piece.resize(std::min(piece_size, span.end - span.first));
      if (!file.read(piece.data(), std::ssize(piece)) || !write(piece)) return;
    }
  }

  /// Closing with bytes unread would reset the connection, and the client might never see the answer.
  void drain() {
    error_code closed;
    if (socket().shutdown(Tcp::socket::shutdown_send, closed); closed) return;
    std::string bytes(piece_size, '\0');
    stream_.expires_after(seconds(1));
    while (await([&](auto done) { stream_.async_read_some(asio::buffer(bytes), done); })) {
    }
  }

  asio::io_context context_;
  boost::beast::tcp_stream stream_{context_};
  boost::beast::flat_buffer buffer_;
  http::request_parser<http::string_body> parser_;
};

}  // namespace

struct Listener::State {
  asio::io_context context;
  Tcp::acceptor acceptor{context};
  std::mutex accepting;
};

Listener::Listener(const std::string& host, int port) : state_(std::make_shared<State>()) {
  try {
    const Tcp::endpoint place = *Tcp::resolver(state_->context).resolve(host, std::to_string(port)).begin();
    state_->acceptor = Tcp::acceptor(state_->context, place);
  } catch (const boost::system::system_error& error) {
    fail("Cannot listen on ", host, " at port ", port, " (", error.code().message(),
         "). Choose another with --port, or check --host.");
  }
}

int Listener::port() const { return state_->acceptor.local_endpoint().port(); }

void Listener::serve(const Headers& headers, const Handler& handler) const {
  const auto answer_one = [&] {
    try {
      Connection connection;
      {
        const std::scoped_lock lock(state_->accepting);
        state_->acceptor.accept(connection.socket());
      }
      connection.answer(headers, handler);
    } catch (const std::exception&) {  // the client left early, or descriptors or memory are short for now
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    }
  };
  for (int i = 1; i < threads; ++i) {
    std::thread([&] {
      for (;;) answer_one();
    }).detach();
  }
  for (;;) answer_one();
}

}  // namespace gesso::web
