//! `include/halomem.h` is what cbindgen makes of the C API. `make header` writes it anew.

use cbindgen::{Builder, Config, DocumentationStyle, Language};

const PREAMBLE: &str = "\
// halomem's C API. See docs/kernels.md.
// Generated from src/ffi/c/mod.rs by `make header`.";

#[test]
fn the_header_is_current() {
    let mut config = Config::default();
    (config.language, config.cpp_compat, config.no_includes) = (Language::C, true, true);
    config.documentation_style = DocumentationStyle::C99;
    config.header = Some(PREAMBLE.into());
    config.include_guard = Some("HALOMEM_H".into());
    config.sys_includes = vec!["stdint.h".into()];
    let mut header = Vec::new();
    let builder = Builder::new().with_config(config).with_src("src/ffi/c/mod.rs");
    builder.generate().unwrap().write(&mut header);

    let path = "include/halomem.h";
    if std::env::var_os("HALOMEM_WRITE_HEADER").is_some() {
        std::fs::write(path, &header).unwrap();
    }
    assert!(std::fs::read(path).unwrap() == header, "{path} is out of date: run `make header`");
}
