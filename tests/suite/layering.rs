//! Imports point one way, as docs/architecture.md says.

/// Each module may use only those before it.
const ORDER: [&str; 15] = [
    "error", "files", "progress", "backend", "formats", "data", "model", "ops", "graph", "generate", "evaluate",
    "train", "bench", "app", "cli",
];

/// The words of each `crate::…` in the code, to the end of its braces if it has any.
fn paths(source: &str) -> Vec<&str> {
    let first_word = |text| str::split(text, |c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
    let code = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let words = code.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(list) => list.split('}').next().unwrap().split(',').map(str::trim).collect(),
        None => vec![rest],
    });
    words.map(first_word).collect()
}

#[test]
fn no_module_uses_one_above_it() {
    let root = std::fs::read_to_string("src/lib.rs").unwrap();
    // A public name belongs to the module that it is exported from.
    let exports: Vec<_> = root.lines().filter_map(|line| line.strip_prefix("pub use ")?.split_once("::")).collect();
    let level = |name: &str| {
        let exporter =
            exports.iter().find(|(_, names)| names.split(|c: char| !c.is_alphanumeric()).any(|word| word == name));
        ORDER.iter().position(|module| *module == exporter.map_or(name, |(module, _)| module))
    };
    let mut checked = 0;
    for file in walkdir::WalkDir::new("src").into_iter().map(Result::unwrap) {
        let (path, module) = (file.path(), file.path().iter().nth(1).and_then(|part| part.to_str()).unwrap_or("lib"));
        if path.extension().is_none_or(|extension| extension != "rs") || ["lib.rs", "main.rs"].contains(&module) {
            continue;
        }
        let own = level(module.trim_end_matches(".rs")).unwrap_or_else(|| panic!("{module} has no place in the order"));
        for name in paths(&std::fs::read_to_string(path).unwrap()).into_iter().filter(|name| !name.is_empty()) {
            assert!(level(name).is_none_or(|used| used <= own), "{} uses {name}", path.display());
            checked += 1;
        }
    }
    assert!(checked > 300, "{checked}");
}
