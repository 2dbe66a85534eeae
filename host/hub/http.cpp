#include "hub/http.h"

#include <curl/curl.h>
#include <gesso/version.h>

#include <algorithm>
#include <memory>
#include <set>

#include "util/signals.h"
#include "util/text.h"

namespace gesso {
namespace {

struct Transfer {
  const HttpRequest& request;
  CURL* handle;
  HttpResponse response;
  int64_t sent = 0;
  std::exception_ptr thrown;  ///< it must not pass through libcurl's C frames
};

size_t take_header(char* data, size_t /*one*/, size_t size, void* context) {
  const std::string_view line(data, size);
  if (const size_t colon = line.find(':'); colon != std::string_view::npos) {
    static_cast<Transfer*>(context)->response.headers[ascii_lowercase(std::string(line.substr(0, colon)))] =
        trim(line.substr(colon + 1));
  }
  return size;
}

size_t take_body(char* data, size_t /*one*/, size_t size, void* context) {
  constexpr size_t largest_kept = size_t{64} << 20;
  Transfer& transfer = *static_cast<Transfer*>(context);
  try {
    curl_easy_getinfo(transfer.handle, CURLINFO_RESPONSE_CODE, &transfer.response.status);
    if (transfer.request.receive && transfer.response.status / 100 == 2) {
      transfer.request.receive(transfer.response.status, {data, size});
    } else if (transfer.response.body.append(data, size).size() > largest_kept) {
      return 0;
    }
    return size;
  } catch (...) {
    transfer.thrown = std::current_exception();
    return 0;
  }
}

size_t give_body(char* data, size_t /*one*/, size_t room, void* context) {
  Transfer& transfer = *static_cast<Transfer*>(context);
  try {
    const int64_t count = std::min(static_cast<int64_t>(room), transfer.request.send_size - transfer.sent);
    transfer.request.send(transfer.sent, data, count);
    transfer.sent += count;
    return count;
  } catch (...) {
    transfer.thrown = std::current_exception();
    return CURL_READFUNC_ABORT;
  }
}

int check_stop(void* /*context*/, curl_off_t, curl_off_t, curl_off_t, curl_off_t) { return stop_requested() ? 1 : 0; }

}  // namespace

HttpResponse http(const HttpRequest& request) {
  const std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> handle(curl_easy_init(), &curl_easy_cleanup);
  Transfer transfer{.request = request, .handle = handle.get()};
  const auto set = [&](CURLoption option, auto value) { curl_easy_setopt(handle.get(), option, value); };
  const std::string range = std::to_string(request.from_byte) + "-";
  set(CURLOPT_URL, request.url.c_str());
#if CURL_AT_LEAST_VERSION(7, 85, 0)
  set(CURLOPT_PROTOCOLS_STR, "http,https");
#else
  set(CURLOPT_PROTOCOLS, long{CURLPROTO_HTTP | CURLPROTO_HTTPS});
#endif
  set(CURLOPT_USERAGENT, "gesso/" GESSO_VERSION);
  set(CURLOPT_FOLLOWLOCATION, request.body.empty() && !request.send ? 1L : 0L);
  set(CURLOPT_MAXREDIRS, 10L);
  set(CURLOPT_NOBODY, request.head_only ? 1L : 0L);
  set(CURLOPT_CONNECTTIMEOUT, 15L);
  set(CURLOPT_LOW_SPEED_LIMIT, 1L);
  set(CURLOPT_LOW_SPEED_TIME, request.silent_seconds);
  if (request.direct) set(CURLOPT_NOPROXY, "*");
  set(CURLOPT_HEADERFUNCTION, take_header);
  set(CURLOPT_HEADERDATA, &transfer);
  set(CURLOPT_WRITEFUNCTION, take_body);
  set(CURLOPT_WRITEDATA, &transfer);
  set(CURLOPT_XFERINFOFUNCTION, check_stop);
  set(CURLOPT_NOPROGRESS, request.most_seconds > 0 ? 1L : 0L);
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_TIMEOUT, request.most_seconds);
  const std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers(
      curl_slist_append(nullptr, "Expect:"), &curl_slist_free_all);  // not every server answers that one
  set(CURLOPT_HTTPHEADER, headers.get());
  for (const std::string& line : request.headers) curl_slist_append(headers.get(), line.c_str());
  if (!request.body.empty()) {
    set(CURLOPT_POSTFIELDS, request.body.c_str());
    curl_slist_append(headers.get(), ("Content-Type: " + request.content_type).c_str());
    if (request.content_type.find("git-lfs") != std::string::npos)
      curl_slist_append(headers.get(), ("Accept: " + request.content_type).c_str());
  }
  if (request.send) {
    set(CURLOPT_UPLOAD, 1L);
    set(CURLOPT_INFILESIZE_LARGE, curl_off_t{request.send_size});
    set(CURLOPT_READFUNCTION, give_body);
    set(CURLOPT_READDATA, &transfer);
  }
  if (request.from_byte > 0) set(CURLOPT_RANGE, range.c_str());
  if (const char* authorities = std::getenv("SSL_CERT_FILE")) set(CURLOPT_CAINFO, authorities);
  if (!request.token.empty()) {
    set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    set(CURLOPT_XOAUTH2_BEARER, request.token.c_str());
  }

  const CURLcode result = curl_easy_perform(handle.get());
  if (transfer.thrown) std::rethrow_exception(transfer.thrown);
  if (request.most_seconds == 0) stop_if_requested();
  curl_easy_getinfo(handle.get(), CURLINFO_RESPONSE_CODE, &transfer.response.status);
  HttpResponse response = std::move(transfer.response);
  const char* url = nullptr;
  curl_easy_getinfo(handle.get(), CURLINFO_EFFECTIVE_URL, &url);
  response.url = url != nullptr ? url : "";
  curl_easy_getinfo(handle.get(), CURLINFO_RETRY_AFTER, &response.retry_after);
  if (result != CURLE_OK) response.failure = curl_easy_strerror(result);
  curl_off_t connected_after = 0;
  curl_easy_getinfo(handle.get(), CURLINFO_CONNECT_TIME_T, &connected_after);
  response.unreachable = result == CURLE_COULDNT_RESOLVE_HOST || result == CURLE_COULDNT_CONNECT ||
                         (result == CURLE_OPERATION_TIMEDOUT && connected_after == 0);
  response.lost = !response.unreachable &&
                  std::set{CURLE_PARTIAL_FILE, CURLE_OPERATION_TIMEDOUT, CURLE_GOT_NOTHING, CURLE_SEND_ERROR,
                           CURLE_RECV_ERROR,   CURLE_SSL_CONNECT_ERROR,  CURLE_HTTP2,       CURLE_HTTP2_STREAM}
                      .contains(result);
  return response;
}

}  // namespace gesso
