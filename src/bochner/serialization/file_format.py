"""The file format of stores, models and checkpoints: every stored name, and the constants that files depend on.

Stored names never change. To rename an attribute in Python, write `stored_name=attribute_name` in its entry. To move
or rename a class, change its `location`. A new field needs a value for earlier files in `defaults`.
"""

from dataclasses import dataclass, field
from typing import Any

FORMAT_VERSION = 2

# Fourier features are ordered in panels: the cosines of this many frequencies, then their sines.
FOURIER_PANEL_SIZE = 32
# A network multiplies the cosines and sines of single input columns by this.
COLUMN_WAVE_AMPLITUDE = 0.2
# The scores at which a probability calibrator's slope changes.
CALIBRATION_KNOTS = (-1.0, -0.5, 0.0, 0.5, 1.0)
# The number of evenly spaced coverages, from 0 to 1, at which a regressor stores its error quantiles.
ERROR_QUANTILE_COUNT = 1001
# The number of hash buckets for groups. A manifest's `group_cut` is an index among them.
GROUP_BUCKET_COUNT = 1 << 16
# The low bits of a target statistic's key, which hold the hash of its codes.
STATISTIC_HASH_BITS = 46
# A standardized target statistic s becomes r·asinh(s/r), with this r.
STATISTIC_LINEAR_RANGE = 1.5
# Under a log link, a score is clipped to this magnitude.
MAX_LOG_SCORE = 30.0
# The estimator parameters that format 1 lacked, with the values that give its behavior.
_NEW_PREDICTOR_PARAMETERS = dict.fromkeys(["categorical_features", "scoring"])
_NEW_DECISION_PARAMETERS = dict.fromkeys(["pos_label", "threshold"])
_NEW_LOSS_PARAMETERS = dict.fromkeys(["tweedie_power", "quantiles"])
_NEW_NETWORK_PARAMETERS = dict.fromkeys(["n_members", "embeddings", "dropout", "callbacks"]) | _NEW_PREDICTOR_PARAMETERS
_NEW_AFFINITY_PARAMETERS = {"affinity": "kernel", "n_neighbors": 8}
FORMAT_2_PARAMETERS = frozenset(
    {*_NEW_NETWORK_PARAMETERS, *_NEW_DECISION_PARAMETERS, *_NEW_LOSS_PARAMETERS, "target_statistics"}
)


@dataclass(frozen=True)
class StoredClass:
    """Each list of fields is a space-separated string of `stored_name` or `stored_name=attribute_name`."""

    location: str  # `module:Class`, relative to the package
    required: str
    fitted: str = ""  # all present in a fitted estimator, and all absent in an unfitted one
    optional: str = ""
    defaults: dict[str, Any] = field(default_factory=dict)  # for the required fields that a format 1 file may lack


_ESTIMATOR = "scale random_state verbose"
_PREDICTOR, _DECISION = "categorical_features scoring", "class_weight pos_label threshold"
_KERNEL = f"{_ESTIMATOR} kernel nu degree coef0 gamma"
_BASIS = f"{_KERNEL} features n_basis orthogonal prototypes"
_LSSVM = f"{_BASIS} alpha folds solver tol precision power keep target_statistics warm_start {_PREDICTOR}"
_CLUSTERING = f"{_BASIS} max_clusters max_rows criterion decoding"
_TWO_VIEWS = f"{_BASIS} n_components kernel_y gamma_y"
_NETWORK = (
    f"{_ESTIMATOR} layers loss stacking column_frequencies optimizer learning_rate momentum schedule weight_decay l2 "
    "epochs batch_size validation_fraction patience tol n_replicas round_steps warm_start checkpoint resume "
    f"n_members embeddings dropout callbacks {_PREDICTOR}"
)

_LSSVM_DEFAULTS = {
    "power": 2.0,
    "keep": None,
    "target_statistics": None,
    "warm_start": False,
} | _NEW_PREDICTOR_PARAMETERS
_CLASSIFIER_NETWORK_DEFAULTS = _NEW_NETWORK_PARAMETERS | _NEW_DECISION_PARAMETERS
_REGRESSOR_NETWORK_DEFAULTS = _NEW_NETWORK_PARAMETERS | _NEW_LOSS_PARAMETERS | {"epsilon": None}

_FITTED = "preprocessor_ n_features_in_ dtype_"
_FITTED_TARGETS = "target_scale_ n_outputs_ flat_target_"
_FITTED_LSSVM = f"{_FITTED} expansion_ kernel_ alpha_ gamma_ solver_ report_"
_FITTED_NETWORK = f"{_FITTED} network_ progress_ plan_ history_ n_iter_ best_epoch_"
_FITTED_CLUSTERING = f"{_FITTED} clusters_ eigenvalues_ n_clusters_ gamma_ selection_"
_FITTED_TWO_VIEWS = f"{_FITTED} y_preprocessor_ x_scores_ y_scores_ correlations_ n_components_"
_FITTED_FEATURES = f"{_FITTED} map_ gamma_ n_components_"

_OPTIONAL = "feature_names_in_"
_OPTIONAL_TRANSFORMER = f"{_OPTIONAL} _sklearn_output_config"
_OPTIONAL_SUPERVISED = f"{_OPTIONAL} trials_ tuning_ background_ validation_metrics_"
_OPTIONAL_LSSVM = f"{_OPTIONAL_SUPERVISED} sums_ cv_errors_"
_OPTIONAL_NETWORK = f"{_OPTIONAL_SUPERVISED} _sklearn_output_config ensemble_"
_OPTIONAL_CLUSTERING = f"{_OPTIONAL} labels_"

STORED_CLASSES = {
    # Stores
    "Manifest": StoredClass(
        "store.manifest:Manifest",
        "schema rule=split_strategy test_fraction seed group_cut segments summary=statistics notes has_copies "
        "time=time_column latest_times",
        defaults={"has_copies": False, "time": None, "latest_times": None},
    ),
    "Segment": StoredClass(
        "store.manifest:Segment",
        "name arrays rows=row_counts chunk_rows checksums metadata_checksums source_files precise_columns "
        "narrow_columns is_test_promoted",
        defaults={"source_files": (), "precise_columns": (), "narrow_columns": (), "is_test_promoted": False},
    ),
    "SourceFile": StoredClass("store.provenance:SourceFile", "path version prefix_size prefix_digest"),
    "ArraySpec": StoredClass("store.chunks:ArraySpec", "dtype row_shape"),
    "Summary": StoredClass("data.blocks:DatasetStatistics", "features target negative_weights=has_negative_weights"),
    "ColumnStats": StoredClass(
        "stats.columns:ColumnStats",
        "weight mean squares=m2 whole=is_integer missing=missing_count counts=category_weights",
    ),
    "Schema": StoredClass(
        "data.schema:Schema",
        "features targets task classes weight group ids source_columns named=has_names "
        "missing=missing_markers date_order exact_text",
    ),
    "Column": StoredClass("data.schema:Column", "name kind offset categories matching", defaults={"matching": "loose"}),
    # Preprocessing and feature maps
    "Preprocessor": StoredClass(
        "preprocessing.preprocessor:Preprocessor",
        "schema fill=fill_values centre=center scale continuous=is_continuous tails=tail_transform indicators overflow",
        defaults={"tails": None, "indicators": None, "overflow": "ignore"},
    ),
    "TablePreprocessor": StoredClass(
        "preprocessing.table:TablePreprocessor",
        "schema plain wide_features calendar_parts statistics bin_edges knot_columns knots has_category_codes",
    ),
    "TargetStatistics": StoredClass(
        "preprocessing.target_statistics:TargetStatistics", "groups keys values center scale"
    ),
    "ColumnGroups": StoredClass("preprocessing.target_statistics:ColumnGroups", "multipliers"),
    "TailTransform": StoredClass("preprocessing.tails:TailTransform", "columns parameters"),
    "TargetScale": StoredClass(
        "preprocessing.target_scale:TargetScale",
        "centre=center scale power quantiles",
        defaults={"power": None, "quantiles": None},
    ),
    "Kernel": StoredClass("features.kernels:Kernel", "name gamma nu degree coef0"),
    "FourierMap": StoredClass("features.fourier:FourierMap", "turns=frequencies_in_cycles"),
    "HankelFourierMap": StoredClass(
        "features.hankel:HankelFourierMap", "pool offsets frequency_factors column_factors row_cell_count"
    ),
    "KernelColumns": StoredClass("features.nystroem:EmpiricalKernelMap", "kernel prototypes"),
    "NystroemMap": StoredClass("features.nystroem:NystroemMap", "columns=kernel_map upper=cholesky_upper"),
    "NeighborMap": StoredClass("solvers.spectral.neighbor_graph:NeighborMap", "prototypes neighbor_count"),
    "Expansion": StoredClass("features.maps:FeatureLinearModel", "features weights bias"),
    # Solvers
    "Moments": StoredClass("stats.moments:Moments", "sums shift rows=row_count"),
    "RunningSums": StoredClass("solvers.lssvm.incremental:RunningSums", "features alpha moments recent=recent_scores"),
    "Factor": StoredClass("solvers.ridge:RidgeCholesky", "upper=cholesky_upper mean=feature_mean weight=total_weight"),
    "Link": StoredClass("solvers.lssvm.calibration:ProbabilityCalibrator", "slopes floor", defaults={"floor": 0.0}),
    "ErrorQuantiles": StoredClass("solvers.lssvm.calibration:ErrorQuantiles", "sizes=absolute_errors"),
    "ErrorScale": StoredClass("stats.error_scale:ErrorScale", "columns knots values"),
    "DecisionRule": StoredClass("stats.thresholds:DecisionRule", "positive_index threshold"),
    "Levels": StoredClass(
        "solvers.deep_rkm:RkmState", "first=level1_hidden bias second=level2_hidden third=level3_hidden"
    ),
    "Components": StoredClass(
        "solvers.spectral.eigen:KernelComponents", "scores=score_model eigenvalues centre=center"
    ),
    "Codebook": StoredClass("solvers.spectral.codebooks:Codebook", "words=codewords by_sign=uses_signs"),
    "Clusters": StoredClass(
        "solvers.spectral.clustering:ClusterAssigner", "scores=score_model codebook faint=min_degree prototype_labels"
    ),
    "Entrywise": StoredClass("solvers.spectral.svd:EntrywiseKernel", "name gamma degree coef0"),
    "Side": StoredClass("solvers.spectral.svd:SvdProjector", "factors kernel vectors"),
    # Networks
    "Inputs": StoredClass(
        "nets.layers:InputLayer",
        "count=input_count columns=periodic_columns turns=frequencies_in_cycles softened=compressed_columns embeddings",
        defaults={"softened": (), "embeddings": None},
    ),
    "FourierBlock": StoredClass("nets.layers:FourierLayer", "frequencies"),
    "ReluBlock": StoredClass("nets.layers:ReluLayer", "width=output_width"),
    "Network": StoredClass("nets.network:NeuralNetwork", "inputs=input_layer blocks outputs=output_count parameters"),
    "Embeddings": StoredClass("nets.embeddings:Embeddings", "knot_counts code_counts numeric_width category_width"),
    "SparseEmbeddings": StoredClass("nets.sparse_embeddings:SparseEmbeddings", "input_count output_width"),
    "Member": StoredClass("nets.ensemble:Member", "network plan weight recipe fold state"),
    "Ensemble": StoredClass("nets.ensemble:Ensemble", "members"),
    "Plan": StoredClass(
        "nets.plan:TrainingPlan",
        "loss optimizer learning_rate momentum schedule weight_decay l2 epochs batch_size n_replicas round_steps "
        "validation_fraction patience tol random_state epsilon dropout category_dropout knot_rate category_rate "
        "tweedie_power quantiles",
        defaults={"epsilon": None, "dropout": 0.0, "category_dropout": 0.0, "knot_rate": 1.0, "category_rate": 1.0}
        | _NEW_LOSS_PARAMETERS,
    ),
    "Progress": StoredClass(
        "nets.state:TrainState",
        "network frozen=frozen_block_count sound=rollback_parameters state=optimizer_state bases=eigenbases "
        "velocity steps=step_count refreshed=last_preconditioner_step epoch round=round_index "
        "tally=metric_sums judged=last_check_step lowest_loss=min_loss recoveries=recovery_count "
        "best=best_snapshot history done=is_done",
    ),
    # Estimators
    "LSSVMClassifier": StoredClass(
        "models.lssvm:LSSVMClassifier",
        f"{_LSSVM} {_DECISION}",
        f"{_FITTED_LSSVM} classes_ link_",
        f"{_OPTIONAL_LSSVM} selected_rule_",
        defaults=_LSSVM_DEFAULTS | _NEW_DECISION_PARAMETERS,
    ),
    "LSSVMRegressor": StoredClass(
        "models.lssvm:LSSVMRegressor",
        f"{_LSSVM} robust intervals",
        f"{_FITTED_LSSVM} {_FITTED_TARGETS} spread_ error_quantiles_ row_weight_",
        f"{_OPTIONAL_LSSVM} score_range_ error_scales_",
        defaults=_LSSVM_DEFAULTS,
    ),
    "HybridClassifier": StoredClass(
        "models.networks:HybridClassifier",
        f"{_NETWORK} sigma {_DECISION}",
        f"{_FITTED_NETWORK} classes_",
        f"{_OPTIONAL_NETWORK} selected_rule_",
        _CLASSIFIER_NETWORK_DEFAULTS,
    ),
    "HybridRegressor": StoredClass(
        "models.networks:HybridRegressor",
        f"{_NETWORK} sigma epsilon tweedie_power quantiles",
        f"{_FITTED_NETWORK} {_FITTED_TARGETS}",
        f"{_OPTIONAL_NETWORK} error_quantiles_ error_scales_",
        _REGRESSOR_NETWORK_DEFAULTS,
    ),
    "MLPClassifier": StoredClass(
        "models.networks:MLPClassifier",
        f"{_NETWORK} {_DECISION}",
        f"{_FITTED_NETWORK} classes_",
        f"{_OPTIONAL_NETWORK} selected_rule_",
        _CLASSIFIER_NETWORK_DEFAULTS,
    ),
    "MLPRegressor": StoredClass(
        "models.networks:MLPRegressor",
        f"{_NETWORK} epsilon tweedie_power quantiles",
        f"{_FITTED_NETWORK} {_FITTED_TARGETS}",
        f"{_OPTIONAL_NETWORK} error_quantiles_ error_scales_",
        _REGRESSOR_NETWORK_DEFAULTS,
    ),
    "DeepRKMClassifier": StoredClass(
        "models.rkm:DeepRKMClassifier",
        f"{_KERNEL} class_weight alpha hidden coupling max_phases",
        f"{_FITTED} classes_ expansion_ gamma_ alpha_ coupling_ n_phases_ levels_ residuals_",
        _OPTIONAL_SUPERVISED,
    ),
    "SemiSupervisedKSC": StoredClass(
        "models.semisupervised:SemiSupervisedKSC",
        f"{_KERNEL} class_weight n_basis smoothness alpha n_clusters affinity n_neighbors",
        f"{_FITTED} classes_ expansion_ gamma_ alpha_ smoothness_ seen_labels_ seen_classes_ n_labelled_",
        f"{_OPTIONAL_SUPERVISED} clusters_",
        _NEW_AFFINITY_PARAMETERS,
    ),
    "Forecaster": StoredClass(
        "models.forecasting:Forecaster",
        f"{_ESTIMATOR} regressor params lags pooled inputs horizon time series_id frequency seasons fill_value power "
        "max_windows",
        "regressor_ last_ series_names_ n_features_in_ dtype_",
        f"{_OPTIONAL} preprocessor_ autoregression_",
        defaults=dict.fromkeys(["time", "series_id", "frequency", "seasons", "fill_value", "power"])
        | {"max_windows": 50_000},
    ),
    "Autoregression": StoredClass(
        "timeseries.direct:Autoregression",
        "layout history usual_scales linear_weights residual_scales missing_step_count median_weights",
    ),
    "WindowLayout": StoredClass(
        "timeseries.windows:WindowLayout", "frequency lags seasons power is_nonnegative has_annual_cycle varying_inputs"
    ),
    "Frequency": StoredClass("timeseries.frequency:Frequency", "unit size origin day_of_month second_of_day timezone"),
    "Panel": StoredClass("timeseries.panel:Panel", "labels offsets first_steps values inputs"),
    "KernelSpectralClustering": StoredClass(
        "models.ksc:KernelSpectralClustering",
        f"{_CLUSTERING} n_clusters affinity n_neighbors",
        _FITTED_CLUSTERING,
        _OPTIONAL_CLUSTERING,
        _NEW_AFFINITY_PARAMETERS,
    ),
    "HierarchicalKSC": StoredClass(
        "models.hierarchical_ksc:HierarchicalKSC",
        f"{_CLUSTERING} min_fit",
        f"{_FITTED_CLUSTERING} parents_ relabelled_",
        _OPTIONAL_CLUSTERING,
    ),
    "IncrementalKSC": StoredClass(
        "models.incremental_ksc:IncrementalKSC",
        f"{_CLUSTERING} memory min_fit",
        f"{_FITTED_CLUSTERING} recent_ events_ names_ n_batches_ n_labels_",
        _OPTIONAL_CLUSTERING,
    ),
    "KernelPCA": StoredClass(
        "models.kpca:KernelPCA",
        f"{_BASIS} n_components robust sparsity",
        f"{_FITTED} components_ gamma_ eigenvalues_ n_components_",
        _OPTIONAL_TRANSFORMER,
    ),
    "KernelCCA": StoredClass(
        "models.cca:KernelCCA", f"{_TWO_VIEWS} alpha", f"{_FITTED_TWO_VIEWS} alpha_", _OPTIONAL_TRANSFORMER
    ),
    "KernelPLS": StoredClass("models.cca:KernelPLS", _TWO_VIEWS, _FITTED_TWO_VIEWS, _OPTIONAL_TRANSFORMER),
    "KernelPMF": StoredClass("models.pmf:KernelPMF", _BASIS, f"{_FITTED} expansion_ gamma_", _OPTIONAL),
    "KernelSVD": StoredClass(
        "models.svd:KernelSVD",
        f"{_ESTIMATOR} n_components kernel gamma degree coef0 compatibility",
        f"{_FITTED} rows_ columns_ singular_values_ components_ n_components_",
        _OPTIONAL_TRANSFORMER,
    ),
    "RandomFourierFeatures": StoredClass(
        "models.transformers:RandomFourierFeatures",
        f"{_KERNEL} n_components orthogonal",
        _FITTED_FEATURES,
        _OPTIONAL_TRANSFORMER,
    ),
    "NystroemFeatures": StoredClass(
        "models.transformers:NystroemFeatures",
        f"{_KERNEL} n_components prototypes",
        _FITTED_FEATURES,
        _OPTIONAL_TRANSFORMER,
    ),
}
