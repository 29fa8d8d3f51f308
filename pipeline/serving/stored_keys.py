"""The one mapping from the field names of stored models to their keys in JSON and YAML files."""

from pydantic import ConfigDict

# Only fields whose stored key differs from their name are listed. A field name has the same key in every model.
STORED_KEYS = {
    # DataInfo
    "row_counts": "rows",
    "excluded_columns": "left_out",
    "leak_warnings": "leaks",
    "fold_count": "folds",
    "duplicates_ungrouped": "repeats_apart",
    # SweepManifest
    "fingerprint": "outcome",
    # SweepSpec
    "base_config": "base",
    "sweep_config": "options",
    "data_info": "info",
    "original_trials": "original",
    # Record
    "end_time": "ended",
    # SweepRecord
    "final_trial_count": "trials_at_end",
    "resume_time": "resumed",
    # RunRecord
    "epoch_end_times": "times",
    "stage_seconds": "seconds",
    "parameter_count": "parameters",
    # FinalistRecord
    "trial_key": "trial",
    "repeat_index": "repeat",
    # BaselineRecord
    "is_boosting": "boosting",
    # EnsembleRecord
    "trial_keys": "trials",
    # PixelRange
    "has_integer_levels": "has_levels",
    # Column
    "units_row_text": "units_cell",
    "has_magnitude_suffix": "abbreviated",
    "dot_thousands": "dotted",
    "max_two_digit_year": "last_year",
    "utc_offset_hours": "zone",
    "extra_missing_tokens": "also_missing",
    "missing_category": "missing_as",
    "has_missing_indicator": "flagged",
    "fill_value": "fill",
    "inlier_range": "bounds",
    "cycle_periods": "cycles",
    "merged_spellings": "merged",
    "has_infrequent_category": "pooled",
    "soft_clipped": "squashed",
    "bin_edges": "edges",
    "is_embedded": "embedded",
    # ArrayFeatures
    "bit_depth": "bits",
    "background_level": "background",
    # TableFeatures
    "footer_row_counts": "total_rows",
    "uses_embeddings": "embeds",
    "subtotal_row_indices": "subtotal_rows",
    "reader_version": "reader",
    # Target
    "class_spellings": "spellings",
    "class_counts": "counts",
    "has_rare_labels": "rare_labels",
    "uses_class_weights": "weighted",
    "uses_prior_correction": "undo_weights",
    "metrics_use_correction": "scores_corrected",
    "prior_correction": "tilt",
    "uses_balanced_decision": "favours_rare",
    "prediction_limits": "limits",
    "target_offset": "origin",
    # LayerStats
    "dead_fraction": "dead",
    "saturated_fraction": "saturated",
    # ClassStats
    "row_count": "rows",
    "false_negatives": "missed",
    "false_positives": "wrongly_answered",
    # Evaluation
    "confidence_intervals": "intervals",
    "trivial_baseline_scores": "trivial",
    "leakage_warnings": "leaks",
    "permutation_importances": "columns",
    "threshold_analysis": "thresholds",
    # OperatingPoint
    "predicted_positives": "flagged",
    "true_positives": "caught",
    # ThresholdAnalysis
    "operating_points": "catches",
}

# The `model_config` of every model that has one of these fields.
STORED_MODEL_CONFIG = ConfigDict(
    alias_generator=lambda name: STORED_KEYS.get(name, name), validate_by_name=True, serialize_by_alias=True
)
