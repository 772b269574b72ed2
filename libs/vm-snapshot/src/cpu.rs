//! The host's CPU, as far as a guest depends on it.

use std::collections::BTreeSet;
use std::{fs, io};

/// The flags of `/proc/cpuinfo` that stand for instructions or for features of paging. A guest looks for
/// those once, and then uses them without asking again.
///
/// The other flags describe power management, virtualization or mitigations. They come and go with the
/// host's kernel, and comparing them would strand sleeping guests at an ordinary update.
const GUEST_FLAGS: &str = "3dnowprefetch abm adx aes bmi1 bmi2 clflushopt clwb clzero cx16 f16c fma fma4 \
    fsgsbase gfni hle invpcid la57 lahf_lm movbe movdir64b movdiri nx ospke pcid pclmulqdq pdpe1gb pku pni \
    popcnt rdpid rdrand rdseed rdtscp rtm serialize sha_ni smap smep ssse3 tbm tsxldtrk umip vaes \
    vpclmulqdq xgetbv1 xop";
/// The prefixes of whole families of such flags.
const GUEST_FLAG_PREFIXES: [&str; 4] = ["amx", "avx", "sse", "xsave"];

/// A host's first CPU.
pub struct Cpu {
    /// The vendor, the family and the model, joined by slashes.
    pub model: String,
    /// The flags that a guest may depend on. Two CPUs of one model can differ in these, because microcode,
    /// the kernel's command line or a hypervisor can turn features off.
    pub flags: BTreeSet<String>,
}

impl Cpu {
    /// Describes this host's CPU.
    pub fn of_host() -> io::Result<Self> {
        Ok(Self::parse(&fs::read_to_string("/proc/cpuinfo")?))
    }

    /// Describes a CPU from the text of `/proc/cpuinfo`.
    pub fn parse(cpuinfo: &str) -> Self {
        let field = |name: &str| {
            let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
            fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
        };
        let model: Vec<_> = ["vendor_id", "cpu family", "model"].into_iter().filter_map(field).collect();
        let flags = field("flags").unwrap_or_default().split_whitespace();
        Self {
            model: model.join("/"),
            flags: flags.filter(|flag| is_guest_flag(flag)).map(Into::into).collect(),
        }
    }

    /// Lists, for a message, the flags of `needed` that this CPU lacks. Returns `None` if it lacks none.
    pub fn missing_flags(&self, needed: &BTreeSet<String>) -> Option<String> {
        let missing: Vec<_> = needed.difference(&self.flags).map(String::as_str).collect();
        (!missing.is_empty()).then(|| missing.join(" "))
    }
}

fn is_guest_flag(flag: &str) -> bool {
    GUEST_FLAGS.split(' ').any(|known| known == flag)
        || GUEST_FLAG_PREFIXES.iter().any(|prefix| flag.starts_with(prefix))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cpu(flags: &str) -> Cpu {
        Cpu::parse(&format!(
            "vendor_id\t: GenuineIntel\ncpu family\t: 6\nmodel\t\t: 85\nmodel name\t: Xeon\n\
             flags\t\t: {flags}\nvmx flags\t: vnmi\n\nvendor_id\t: Other\n"
        ))
    }

    #[test]
    fn lost_instructions_are_named_and_other_differences_are_not() {
        let then = cpu("sse4_2 avx2 avx512f rtm fsgsbase invpcid_single pti md_clear");
        assert_eq!(then.model, "GenuineIntel/6/85");
        let missing = |flags| cpu(flags).missing_flags(&then.flags);
        assert_eq!(missing("sse4_2 avx2 avx512f rtm fsgsbase sha_ni ibrs_enhanced"), None);
        assert_eq!(missing("sse4_2 avx2 pti").as_deref(), Some("avx512f fsgsbase rtm"));
    }
}
