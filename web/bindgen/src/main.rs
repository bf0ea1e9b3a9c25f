//! `wasm-bindgen --target web`, without the test runner and web server that make its own program slow to build.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let [module, folder] = &arguments[..] else { return Err("usage: tilegrad-bindgen MODULE.wasm FOLDER".into()) };
    let mut bindgen = wasm_bindgen_cli_support::Bindgen::new();
    bindgen.input_path(module).web(true)?.typescript(false).remove_name_section(true).omit_default_module_path(false);
    Ok(bindgen.generate(folder)?)
}
