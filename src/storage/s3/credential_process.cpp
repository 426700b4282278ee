#include "storage/s3/credential_process.hpp"

// clang-format off
#include "storage/s3/aws_library.hpp"
#include <aws/common/date_time.h>
// clang-format on

#include <sys/mman.h>
#include <sys/wait.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "util/error.hpp"
#include "util/files.hpp"
#include "util/handles.hpp"
#include "util/spawn.hpp"
#include "util/text.hpp"

namespace headrace::storage::s3 {
namespace {

Error process_failure(const std::string& cause) {
  return {ErrorKind::storage, cause, ErrorCause::denied};
}

std::vector<std::string> command_words(std::string_view command) {
  std::vector<std::string> words;
  bool is_in_word = false;
  char open_quote = '\0';
  for (std::size_t at = 0; at < command.size(); ++at) {
    const char each = command[at];
    if (open_quote == '\0' && (each == ' ' || each == '\t')) {
      is_in_word = false;
      continue;
    }
    if (!std::exchange(is_in_word, true)) words.emplace_back();
    if (each == '\\' && open_quote != '\'') {
      if (++at == command.size()) throw process_failure("it must be on one line");
      if (open_quote == '"' && command[at] != '"' && command[at] != '\\') words.back() += each;
      words.back() += command[at];
    } else if (open_quote == '\0' ? each == '"' || each == '\'' : each == open_quote) {
      open_quote = open_quote == '\0' ? each : '\0';
    } else {
      words.back() += each;
    }
  }
  if (open_quote != '\0') throw process_failure("a quote is not closed before ' #' or the end");
  return words;
}

// Files in memory take the output, so a program that outlives the job holds no pipe open.
std::string standard_output_of(const std::vector<std::string>& words) {
  const Descriptor output(::memfd_create("credentials", MFD_CLOEXEC));
  const Descriptor messages(::memfd_create("messages", MFD_CLOEXEC));
  if (!output || !messages) throw system_failure("a file in memory", "open", errno);
  const pid_t child =
      spawn(words, {{STDOUT_FILENO, output.get()}, {STDERR_FILENO, messages.get()}});
  if (child < 0) {
    const std::string cause = errno_text(errno);
    throw process_failure(fmt::format("{} cannot start: {}", quote(words[0]), cause));
  }
  int status = 0;
  TEMP_FAILURE_RETRY(::waitpid(child, &status, 0));
  const auto text_of = [](const Descriptor& file) {
    return read_small_file(fmt::format("/proc/self/fd/{}", file.get())).value_or("");
  };
  if (status == 0) return text_of(output);
  throw process_failure(
      fmt::format("{} failed, and said {}", quote(words[0]), quote(trim(text_of(messages)))));
}

}  // namespace

Credentials run_credential_process(std::string_view command) {
  // No message shows the output, which holds the secret.
  auto json = nlohmann::json::parse(standard_output_of(command_words(command)), nullptr, false);
  if (!json.is_object() || json["Version"] != 1 || !json["AccessKeyId"].is_string())
    throw process_failure(R"(its output must be JSON with "Version": 1 and an "AccessKeyId")");
  const auto text_at = [&](const char* key) {
    return json[key].is_string() ? json[key].get<std::string>() : "";
  };
  Credentials credentials{text_at("AccessKeyId"), text_at("SecretAccessKey"),
                          text_at("SessionToken")};
  if (json["Expiration"].is_null()) return credentials;
  const std::string expiration = text_at("Expiration");
  const aws_byte_cursor text = as_cursor(expiration);
  aws_date_time time{};
  if (aws_date_time_init_from_str_cursor(&time, &text, AWS_DATE_FORMAT_ISO_8601) != AWS_OP_SUCCESS)
    throw process_failure("its \"Expiration\" is not a time in ISO 8601");
  credentials.expiration.emplace(
      std::chrono::seconds(std::clamp<std::int64_t>(time.timestamp, 0, UINT32_MAX)));
  return credentials;
}

}  // namespace headrace::storage::s3
