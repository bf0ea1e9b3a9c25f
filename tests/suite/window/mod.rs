//! The window.

mod driver;
mod job;
mod runs;
mod states;

#[cfg(target_os = "linux")]
#[test]
fn with_no_display_it_says_so() {
    let folder = crate::common::Folder::new();
    crate::common::Outcome::of(folder.command("gui").env_remove("DISPLAY").env_remove("WAYLAND_DISPLAY"))
        .fails(1, &["no display"]);
    folder.run("gui nowhere").fails(1, &["nowhere is not a run"]);
}

/// The real window opens, and draws the accent colour of its Start button.
#[cfg(target_os = "linux")]
#[test]
#[ignore = "needs xvfb-run, ImageMagick and a GPU; a software one will do"]
fn the_real_window_opens() {
    let script = r#""$0" gui & for try in $(seq 60); do sleep 1
        import -window root -crop 400x60+0+0 -depth 8 txt:- | grep -qi 3B82F6 && kill $! && exit 0; done; kill $!; exit 1"#;
    let mut command = std::process::Command::new("xvfb-run");
    crate::common::Outcome::of(
        command
            .args(["-a", "-s", "-screen 0 1200x820x24", "sh", "-c", script, env!("CARGO_BIN_EXE_tilegrad")])
            .env_remove("WAYLAND_DISPLAY"),
    )
    .succeeds();
}
