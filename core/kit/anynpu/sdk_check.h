// Checks a plugin's lists (see sdk_library.h) against the SDK's real headers, at compile time.
// Include the plugin's declarations first and the SDK's headers second. Then, outside any
// namespace, where the lists' type names mean the SDK's own types:
//
//   XRT_CONSTANTS(ANYNPU_SDK_CHECK_CONSTANT)
//   ANYNPU_SDK_CHECK_TABLE(my_plugin::Xrt, XRT_FUNCTIONS)
#pragma once

#include <boost/preprocessor/seq/for_each.hpp>
#include <boost/preprocessor/stringize.hpp>
#include <boost/preprocessor/variadic/to_seq.hpp>
#include <cstdint>
#include <type_traits>

#include "anynpu/sdk_library.h"

namespace anynpu::sdk {

// Whether the two types are passed and stored alike. Opaque types match each other.
template <typename Ours, typename Theirs>
constexpr bool same_layout() {
  if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>) {
    return same_layout<std::remove_pointer_t<Ours>, std::remove_pointer_t<Theirs>>();
  } else if constexpr (std::is_void_v<Ours> || std::is_void_v<Theirs>) {
    return !std::is_scalar_v<Ours> && !std::is_scalar_v<Theirs>;
  } else if constexpr (requires { sizeof(Ours) + sizeof(Theirs); }) {
    return sizeof(Ours) == sizeof(Theirs) && alignof(Ours) == alignof(Theirs) &&
           std::is_floating_point_v<Ours> == std::is_floating_point_v<Theirs> &&
           std::is_pointer_v<Ours> == std::is_pointer_v<Theirs>;
  } else {
    return std::is_class_v<Ours> && std::is_class_v<Theirs>;
  }
}

template <typename Ours, typename Theirs>
inline constexpr bool kSameLayouts = false;
template <typename OurResult, typename... Ours, typename TheirResult, typename... Theirs>
inline constexpr bool kSameLayouts<OurResult(Ours...), TheirResult(Theirs...)> =
    same_layout<OurResult, TheirResult>() && (same_layout<Ours, Theirs>() && ...);

// Each name gets an overload that takes this, so that naming it is legal in any SDK version. If
// the headers lack the function, that overload is alone and its type can be deduced.
struct Absent {};
template <typename Signature>
struct Overloads {
  template <typename Only>
  static void single(Only*);
  static void has_signature(Signature*);
};

}  // namespace anynpu::sdk

// NOLINTBEGIN(bugprone-macro-parentheses)
#define ANYNPU_SDK_CHECK_CONSTANT(type, name, value)                       \
  static_assert(static_cast<int64_t>(name) == static_cast<int64_t>(value), \
                #name " has another value in the SDK");

#define ANYNPU_SDK_TEST(test, signature, name)                       \
  []<typename S = signature>() {                                     \
    return requires { ::anynpu::sdk::Overloads<S>::test(&::name); }; \
  }()
#define ANYNPU_SDK_OR_DECLARED(r, signature, name) || !ANYNPU_SDK_TEST(single, signature, name)
#define ANYNPU_SDK_CHECK_NAME(r, signature, name)                                                  \
  void name(::anynpu::sdk::Absent);                                                                \
  static_assert(                                                                                   \
      ANYNPU_SDK_TEST(single, signature, name) || ANYNPU_SDK_TEST(has_signature, signature, name), \
      BOOST_PP_STRINGIZE(name) " has another signature in the SDK");
#define ANYNPU_SDK_CHECK_NAMES(need, signature, ...)                                               \
  BOOST_PP_SEQ_FOR_EACH(ANYNPU_SDK_CHECK_NAME, signature, BOOST_PP_VARIADIC_TO_SEQ(__VA_ARGS__))   \
  static_assert(::anynpu::sdk::Need::need ==                                                       \
                    ::anynpu::sdk::Need::kOptional BOOST_PP_SEQ_FOR_EACH(                          \
                        ANYNPU_SDK_OR_DECLARED, signature, BOOST_PP_VARIADIC_TO_SEQ(__VA_ARGS__)), \
                "the SDK does not declare " #__VA_ARGS__);
#define ANYNPU_SDK_CHECK_TYPES(need, signature, name, ...)                               \
  static_assert(::anynpu::sdk::kSameLayouts<decltype(Ours::name)::Signature, signature>, \
                "a type that " #name " takes has another size in the SDK");

#define ANYNPU_SDK_CHECK_TABLE(Table, FUNCTIONS) \
  FUNCTIONS(ANYNPU_SDK_CHECK_NAMES)              \
  namespace check_##FUNCTIONS {                  \
    using Ours = Table;                          \
    FUNCTIONS(ANYNPU_SDK_CHECK_TYPES)            \
  }
// NOLINTEND(bugprone-macro-parentheses)
