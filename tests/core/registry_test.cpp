// The registry is one per process, so each case runs in a process of its own.
#include "anynpu/registry.h"

#include "tests/core/scratch.h"

namespace anynpu::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

template <typename Body>
void in_new_process(const Body& body) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(
      {
        body();
        const testing::TestResult& result =
            *testing::UnitTest::GetInstance()->current_test_info()->result();
        for (int i = 0; i < result.total_part_count(); ++i)
          std::cerr << result.GetTestPartResult(i);
        std::_Exit(result.Failed() ? 1 : 0);
      },
      testing::ExitedWithCode(0), "");
}

std::string fake(std::string_view library, std::string_view options = "") {
  return std::format("plugin: fake\nplugins:\n  fake:\n    library: {}\n    options: {{{}}}\n",
                     library, options);
}

std::string start_error(const std::string& text) {
  const Scratch scratch;
  return error_of([&] {
    configure(scratch.write(text));
    configured_plugin();
  });
}

TEST(Registry, RefusesBadPluginsAndThenLoadsAGoodOne) {
  in_new_process([] {
    EXPECT_THAT(start_error("plugin: tpu"),
                AllOf(HasSubstr("config.yaml:1: unknown plugin 'tpu'"), HasSubstr("cpu")));
    EXPECT_THAT(start_error("plugins:\n  cpuu:"), HasSubstr(":2: unknown plugin 'cpuu'"));
    EXPECT_THAT(start_error(fake("/no/such.so")),
                HasSubstr(":4: plugin 'fake': the library /no/such.so does not exist"));
    EXPECT_THAT(start_error(fake("config.yaml")), HasSubstr("config.yaml did not load"));
    EXPECT_THAT(start_error(fake(CORE_LIBRARY)), HasSubstr("is not an anynpu plugin"));
    EXPECT_THAT(start_error(fake(CPU_PLUGIN)),
                HasSubstr("holds the plugin 'cpu'; expected 'fake'"));
    EXPECT_THAT(start_error(fake(FAKE_2_0)),
                HasSubstr("ABI version 2.0; expected major version 1"));
    EXPECT_THAT(start_error(fake(FAKE_1_0, "cont: 1")),
                HasSubstr(":5: unknown option 'cont' for the plugin 'fake'; expected one of: "
                          "broken, count, folder"));
    EXPECT_THAT(start_error(fake(FAKE_1_0, "count: many")), HasSubstr(":5: count: expected a"));
    EXPECT_THAT(start_error(fake(FAKE_1_0, "broken: on")),
                HasSubstr("the plugin 'fake' could not start: no card found"));

    const Scratch scratch;
    configure(scratch.write(fake(FAKE_1_0, "count: 3, folder: sdk")));
    const Plugin& plugin = configured_plugin();
    EXPECT_EQ(plugin.abi.describe(), (scratch.folder() / "sdk").string() + " 3");
    EXPECT_EQ(plugin.abi.abi_minor, 0U);
    EXPECT_EQ(plugin.graph.build, nullptr);
  });
}

TEST(Registry, ConfigureWinsOverTheEnvironment) {
  in_new_process([] {
    setenv("ANYNPU_CONFIG", "/no/such.yaml", 1);
    EXPECT_THAT(error_of(active_config), HasSubstr("/no/such.yaml"));
    const Scratch scratch;
    configure(scratch.write(fake(FAKE_1_0)));
    EXPECT_EQ(active_config().plugin.value, "fake");
    setenv("ANYNPU_PLUGIN", "CPU", 1);
    configure(scratch.write(fake(FAKE_1_0)));
    EXPECT_EQ(configured_plugin().name, "cpu");
  });
}

TEST(Registry, RefusesToChangeAPluginInUse) {
  in_new_process([] {
    EXPECT_EQ(configured_plugin().name, "cpu");
    EXPECT_EQ(start_error("plugin: CPU"), "no error");
    EXPECT_THAT(start_error(fake(FAKE_1_0)), HasSubstr("too late"));
    EXPECT_THAT(start_error("plugins: {cpu: {options: {devices: 2}}}"), HasSubstr("too late"));
    EXPECT_EQ(active_config().plugin.value, "cpu");
  });
}

}  // namespace
}  // namespace anynpu::test
