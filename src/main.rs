//! The `tilegrad` command.

fn main() -> std::process::ExitCode {
    tilegrad::cli::main()
}
