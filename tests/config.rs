//! Settings as people write them.

use halomem::policy::Registry;
use halomem::{Bytes, Config, Runtime, Sim, SimSpec, Size, Stats};

fn open(config: &Config) -> halomem::Result<Stats> {
    let sim =
        Sim::new(SimSpec { fast: Bytes::gib(80), slow: Bytes::gib(100), link: Bytes::gib(1) });
    Ok(Runtime::simulated(config, &Registry::default(), &sim)?.stats())
}

fn load(bytes: &[u8]) -> halomem::Result<Stats> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    open(&Config::load(&file)?)
}

#[test]
fn sizes_read_as_typed() {
    let gib = 1 << 30;
    for (text, bytes) in [
        ("24GiB", 24 * gib),
        ("24 GB", 24_000_000_000),
        ("24gb", 24_000_000_000),
        ("24g", 24 * gib),
        ("24Gi", 24 * gib),
        (" 24\u{a0}gib ", 24 * gib),
        ("1.5GiB", 3 * gib / 2),
        (".5 MiB", 1 << 19),
        ("4096", 4096),
        ("80%", 80 * gib),
        ("12.5 %", 25 * gib / 2),
    ] {
        assert_eq!(text.parse::<Size>().unwrap().of(Bytes::gib(100)), Bytes(bytes), "{text}");
    }
}

#[test]
fn what_is_not_a_size_is_refused_with_the_cause() {
    for (text, cause) in [
        ("", "a positive number"),
        ("-1GiB", "a positive number"),
        ("1.2.3G", "a positive number"),
        ("nan", "a positive number"),
        ("1,5GiB", "comma"),
        ("0.8", "add a unit"),
        ("24 gigs", "the units are"),
        ("24é", "the units are"),
        ("120%", "over 100%"),
        ("99999999999TiB", "it is over"),
    ] {
        let error = text.parse::<Size>().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn mistakes_name_the_file_the_line_and_the_nearest_name() {
    for (text, expected) in [
        (
            "\n[tiers.device]\nbugdet = '1GiB'",
            "a.toml:3: tiers.device.bugdet: unknown key \"bugdet\"; the nearest is \"budget\"",
        ),
        (
            "[tiers.devcie]\nbudget = '1GiB'",
            "a.toml:1: tiers.devcie: unknown key \"devcie\"; the nearest is \"device\"",
        ),
        ("[polcy]", "a.toml:1: polcy: unknown key \"polcy\"; the nearest is \"policy\""),
        (
            "[policy]\n\nname = 'prefer_fast'",
            "a.toml:3: policy.name: unknown policy \"prefer_fast\"; the nearest is \"prefer-fast\"",
        ),
        (
            "[policy.halo]\nheadrom = '1%'",
            "a.toml:2: policy.halo.headrom: unknown key \"headrom\"; the nearest is \"headroom\"",
        ),
        (
            "[policy.interleave]\nfast_share = 2",
            "a.toml:2: policy.interleave.fast_share: expected a number from 0 to 1",
        ),
        ("[policy.lru]\nx = 2", "a.toml:2: policy.lru.x: unknown key \"x\"; this table takes none"),
        ("policy = 'lru'", "a.toml:1: policy: expected a table: [policy]"),
        (
            "[runtime]\nbackend = 'CUDA'",
            "a.toml:2: runtime.backend: unknown backend \"CUDA\"; the nearest is \"cuda\"",
        ),
        ("[runtime]\nsummary = 'no'", "a.toml:2: runtime.summary: expected true or false"),
        (
            "[tiers.host]\nbudget = '1 gigs'",
            "a.toml:2: tiers.host.budget: \"1 gigs\" is not a size",
        ),
        (
            "[[rules]]\ntier = 'host'\n[[rules]]\nkind = 'weight'",
            "a.toml:4: rules.kind: unknown kind \"weight\"",
        ),
        (
            "[[rules]]\ntier = 'host'\n[[rules]]\nkind = 'state'",
            "a.toml:3: rules.tier: a rule needs tier",
        ),
        (
            "[[rules]]\nteir = 'host'",
            "a.toml:2: rules.teir: unknown key \"teir\"; the nearest is \"tier\"",
        ),
        ("[rules]\ntier = 'host'", "a.toml:1: rules: expected a list of tables: [[rules]]"),
        ("runtime.sample_every = 100", "a.toml:1: runtime.sample_every: unknown key"),
        ("[tiers.host]\nbudget = 24GiB", "a.toml:2: "),
        (
            "[tiers.device]\npage_size = '3MiB'",
            "a.toml:2: tiers.device.page_size: expected a power of two",
        ),
        ("[tiers.device]\nbudget = '81GiB'", "the budget of 81.00 GiB is more than the 80.00 GiB"),
        (
            "[tiers.device]\nbudget = 24",
            "the budget of 24 B is less than one page of 4.00 KiB; is a unit missing",
        ),
    ] {
        let error = Config::parse(text, "a.toml").and_then(|config| open(&config)).unwrap_err();
        assert!(error.to_string().starts_with(expected), "{error}");
    }
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let text = "# größe\n[policy]\nname = 'lru'\n[tiers]\ndevice.budget = '50%'\nhost = { budget = '1 GB' }\n";
    let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16 = |unit: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(unit).collect();
    for bytes in
        [text.into(), marked.clone().into_bytes(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]
    {
        let stats = load(&bytes).unwrap();
        assert_eq!(
            (&*stats.policy, stats.fast.budget, stats.slow.budget),
            ("lru", Bytes::gib(40), Bytes(1_000_000_000))
        );
    }
    assert!(load("\u{feff}\r\n\r\nx = 1".as_bytes()).unwrap_err().to_string().contains(":3: x"));
}

#[test]
fn carriage_returns_alone_are_named_as_the_cause() {
    for text in ["[policy]\rname = 'lru'\r", "# a comment\r[policy]\rname = 'lru'"] {
        assert!(load(text.as_bytes()).unwrap_err().to_string().contains("carriage returns alone"));
    }
}

#[test]
fn a_file_that_is_no_configuration_is_refused() {
    assert!(load(&[0xc3, 0x28]).unwrap_err().to_string().contains("save it as UTF-8"));
    assert!(Config::load("/dev/zero").unwrap_err().to_string().contains("at most 1.00 MiB"));
    assert!(
        Config::load("nowhere.toml")
            .unwrap_err()
            .to_string()
            .starts_with("nowhere.toml: can't read")
    );
}

#[test]
fn each_built_in_policy_has_a_file_that_selects_it() {
    for name in Registry::default().names() {
        let config =
            Config::load(format!("{}/policies/{name}.toml", env!("CARGO_MANIFEST_DIR"))).unwrap();
        assert_eq!(open(&config).unwrap().policy, name);
    }
}
