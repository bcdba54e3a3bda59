//! The processors and kernels that halomem works on.

use super::mapping::SMALL_PAGE;
use crate::{Bytes, Error, Result};

/// Refuses an unsupported processor or page size. The samplers and the moves between NUMA nodes count in
/// pages of 4 KiB, and the rings that kernels share with the host have been checked on x86-64 alone.
pub(crate) fn check_platform() -> Result<()> {
    // SAFETY: it only reads a setting.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) };
    check(std::env::consts::ARCH, Bytes(page as u64))
}

fn check(architecture: &str, page: Bytes) -> Result<()> {
    if (architecture, page) == ("x86_64", SMALL_PAGE) {
        return Ok(());
    }
    Err(Error::Config(format!(
        "this machine is {architecture} with pages of {page}, and halomem needs x86_64 with pages \
         of {SMALL_PAGE}"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_architecture_or_page_size_is_refused_by_name() {
        let refusal = |name, kib| check(name, Bytes::kib(kib)).unwrap_err().to_string();
        assert!(
            refusal("aarch64", 64).starts_with("this machine is aarch64 with pages of 64.00 KiB")
        );
        assert!(refusal("aarch64", 4).contains("needs x86_64"));
        assert!(refusal("x86_64", 16).contains("16.00 KiB"));
        check_platform().unwrap();
    }
}
