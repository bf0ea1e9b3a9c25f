//! The look, and the small widgets that the tabs share.

use eframe::egui::{self, Color32, CornerRadius, RichText, Theme, Ui, vec2};

/// They read well on both themes, and apart under the common kinds of colour blindness.
pub(super) const COLOURS: [Color32; 6] = [
    Color32::from_rgb(0x3b, 0x82, 0xf6),
    Color32::from_rgb(0xf0, 0x8c, 0x1a),
    Color32::from_rgb(0x10, 0xa9, 0x81),
    Color32::from_rgb(0xc0, 0x62, 0xd8),
    Color32::from_rgb(0xe5, 0x48, 0x5d),
    Color32::from_rgb(0x7c, 0x8a, 0x9e),
];

pub(super) fn colour(index: usize) -> Color32 {
    COLOURS[index % COLOURS.len()]
}

pub(super) fn install(ctx: &egui::Context) {
    // The page, a card, a control, and text.
    let themes = [
        (Theme::Dark, [0x11_14_1a, 0x1b_20_29, 0x2b_32_3f, 0xd5_db_e5]),
        (Theme::Light, [0xf0_f2_f6, 0xff_ff_ff, 0xdf_e4_ec, 0x22_29_35]),
    ];
    for (theme, colours) in themes {
        let [page, card, control, text] = colours.map(u32::to_be_bytes).map(|[_, r, g, b]| Color32::from_rgb(r, g, b));
        ctx.style_mut_of(theme, |style| {
            (style.spacing.item_spacing, style.spacing.button_padding, style.spacing.interact_size.y) =
                (vec2(8.0, 8.0), vec2(10.0, 4.0), 24.0);
            let visuals = &mut style.visuals;
            (visuals.panel_fill, visuals.window_fill, visuals.faint_bg_color, visuals.extreme_bg_color) =
                (page, card, card, page);
            (visuals.selection.bg_fill, visuals.selection.stroke.color) = (COLOURS[0], Color32::WHITE);
            visuals.weak_text_alpha = 0.72;
            let widgets = &mut visuals.widgets;
            (widgets.inactive.bg_fill, widgets.inactive.weak_bg_fill, widgets.noninteractive.bg_stroke.color) =
                (control, control, control);
            (widgets.inactive.fg_stroke.color, widgets.noninteractive.fg_stroke.color) = (text, text);
            for widget in [&mut widgets.inactive, &mut widgets.hovered, &mut widgets.active, &mut widgets.open] {
                widget.corner_radius = CornerRadius::same(6);
            }
        });
    }
}

/// A panel as wide as the space allows.
pub(super) fn card<T>(ui: &mut Ui, contents: impl FnOnce(&mut Ui) -> T) -> T {
    let frame = egui::Frame::new().fill(ui.visuals().faint_bg_color).corner_radius(10).inner_margin(10);
    let filled = |ui: &mut Ui| {
        ui.set_width(ui.available_width());
        ui.vertical(contents).inner
    };
    frame.show(ui, filled).inner
}

pub(super) fn caption(ui: &mut Ui, text: impl Into<String>) -> egui::Id {
    ui.label(RichText::new(text).size(12.0).weak()).id
}

pub(super) fn primary(text: &str) -> egui::Button<'static> {
    egui::Button::new(RichText::new(text).color(Color32::WHITE)).fill(COLOURS[0]).min_size(vec2(76.0, 0.0))
}

/// `count` cells in as many equal columns of at least `least` points as fit.
pub(super) fn flow(ui: &mut Ui, count: usize, least: f32, mut cell: impl FnMut(&mut Ui, usize)) {
    let across = (1..=count)
        .rev()
        .find(|&across| count.is_multiple_of(across) && ui.available_width() / across as f32 >= least)
        .unwrap_or(1);
    for first in (0..count).step_by(across) {
        ui.columns(across, |columns| columns.iter_mut().zip(first..).for_each(|(ui, index)| cell(ui, index)));
    }
}

/// One of several values, as a row of buttons.
pub(super) fn choose<T: PartialEq + Copy>(ui: &mut Ui, value: &mut T, choices: &[(T, &str)]) {
    ui.horizontal(|ui| {
        ui.spacing_mut().item_spacing.x = 2.0;
        choices.iter().for_each(|&(choice, name)| _ = ui.selectable_value(value, choice, name));
    });
}

pub(super) fn duration(seconds: f64) -> String {
    match seconds.round() as u64 {
        seconds @ ..60 => format!("{seconds} s"),
        seconds @ ..3600 => format!("{} min {:02} s", seconds / 60, seconds % 60),
        seconds => format!("{} h {:02} min", seconds / 3600, seconds / 60 % 60),
    }
}
