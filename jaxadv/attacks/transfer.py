"""Transfer attacks, which optimize adversarial examples on a surrogate to attack other models."""

from jaxadv.attacks import losses
from jaxadv.attacks.descent import Descent
from jaxadv.attacks.steps import constant
from jaxadv.attacks.transforms import (
    BlockShuffle,
    Flatness,
    InputDiversity,
    Momentum,
    Nesterov,
    ScaleCopies,
    Transform,
    TranslationSmoothing,
)


def recipe(*parts: Transform, steps: int = 10, relative_step: float = 0.25) -> Descent:
    """Build iterative FGSM on the log-odds, with the transforms `parts` and no random start.

        x = P(x + relative_step * eps * steepest(-parts(g)))

    Args:
        parts: Transforms from `jaxadv.transforms`, applied in order.
        steps: The number of steps.
        relative_step: The step size, as a fraction of epsilon.

    Returns:
        An attack that runs every step and returns its last iterate. It does not reweight the
        members of an ensemble.

    Example:
        >>> method = ja.transfer.recipe(ja.transforms.Momentum(decay=0.9), steps=20)
        >>> x = ja.perturb(method, model, images, labels, ja.Linf(0.2))
        >>> print(np.median(x, axis=(1, 2)).argmax(axis=1) != labels)  # on another model
        [ True False]
    """
    schedule = constant(relative_step)
    return Descent(steps, schedule, losses.log_odds, transforms=parts, reweight=False, keep="last")


def mi_fgsm(steps: int = 10) -> Descent:
    """Build MI-FGSM, the momentum iterative method (Dong et al., arXiv 1710.06081).

        v = v + g / mean |g|
        x = P(x + eps / 4 * steepest(-v))

    Returns:
        An attack that costs `steps` gradient evaluations.

    Example:
        >>> x = ja.perturb(ja.transfer.mi_fgsm(), model, images, labels, ja.Linf(0.2))
        >>> print(np.median(x, axis=(1, 2)).argmax(axis=1) != labels)  # on another model
        [ True False]
    """
    return recipe(Momentum(), steps=steps)


def ni_fgsm(steps: int = 10) -> Descent:
    """Build NI-FGSM, with Nesterov momentum (Lin et al., arXiv 1908.06281).

        `mi_fgsm`, with g evaluated at the look-ahead point: x - eps / 4 * v, in Linf

    Returns:
        An attack that costs `steps` gradient evaluations.

    Example:
        >>> x = ja.perturb(ja.transfer.ni_fgsm(), model, images, labels, ja.Linf(0.2))
        >>> print(np.median(x, axis=(1, 2)).argmax(axis=1) != labels)  # on another model
        [ True False]
    """
    return recipe(Nesterov(), steps=steps)


def di_fgsm(steps: int = 10) -> Descent:
    """Build DI-FGSM, input diversity with momentum (Xie et al., arXiv 1803.06978).

        `mi_fgsm`, with x randomly resized and padded before the gradient, with probability 0.5

    Returns:
        An attack that costs `steps` gradient evaluations.

    Example:
        >>> x = ja.perturb(ja.transfer.di_fgsm(), model, images, labels, ja.Linf(0.2))
        >>> print(np.median(x, axis=(1, 2)).argmax(axis=1) != labels)  # on another model
        [ True False]
    """
    return recipe(InputDiversity(), Momentum(), steps=steps)


def ti_fgsm(steps: int = 10) -> Descent:
    """Build TI-FGSM, the translation-invariant method (Dong et al., arXiv 1904.02884).

        `di_fgsm`, with g convolved with a Gaussian kernel of 15 x 15 pixels

    Returns:
        An attack that costs `steps` gradient evaluations.

    Example:
        >>> x = ja.perturb(ja.transfer.ti_fgsm(), model, images, labels, ja.Linf(0.2))
        >>> print(np.median(x, axis=(1, 2)).argmax(axis=1) != labels)  # on another model
        [ True False]
    """
    return recipe(InputDiversity(), TranslationSmoothing(), Momentum(), steps=steps)


def si_ni_fgsm(steps: int = 10) -> Descent:
    """Build SI-NI-FGSM, the scale-invariant method (Lin et al., arXiv 1908.06281).

        `ni_fgsm`, with the loss averaged over x divided by 1, 2, 4, 8 and 16

    Returns:
        An attack that costs 5 * `steps` gradient evaluations.

    Example:
        >>> x = ja.perturb(ja.transfer.si_ni_fgsm(), model, images, labels, ja.Linf(0.2))
        >>> print(np.median(x, axis=(1, 2)).argmax(axis=1) != labels)  # on another model
        [ True False]
    """
    return recipe(Nesterov(), ScaleCopies(), steps=steps)


def bsr(steps: int = 10, copies: int = 20) -> Descent:
    """Build BSR, block shuffle and rotation (Wang et al., arXiv 2308.10299).

        `mi_fgsm`, with the loss averaged over copies whose 2 x 2 blocks are shuffled and rotated

    Returns:
        An attack that costs `copies` * `steps` gradient evaluations.

    Example:
        >>> x = ja.perturb(ja.transfer.bsr(), model, images, labels, ja.Linf(0.2))
        >>> print(np.median(x, axis=(1, 2)).argmax(axis=1) != labels)  # on another model
        [ True False]
    """
    return recipe(BlockShuffle(copies), Momentum(), steps=steps)


def mef(steps: int = 10, copies: int = 20) -> Descent:
    """Build MEF, maximin expected flatness (Qiu et al., arXiv 2405.16181).

        `mi_fgsm` with a momentum decay of 0.5, and the loss averaged over points within 2 eps of x

    Returns:
        An attack that costs `copies` * `steps` gradient evaluations.

    Example:
        >>> x = ja.perturb(ja.transfer.mef(), model, images, labels, ja.Linf(0.2))
        >>> print(np.median(x, axis=(1, 2)).argmax(axis=1) != labels)  # on another model
        [ True False]
    """
    return recipe(Flatness(copies), Momentum(0.5), steps=steps)


def strongest(steps: int = 50) -> Descent:
    """Build the recommended transfer attack, which `jaxadv attack --attack transfer` runs.

        `bsr` with one copy per step, smaller rotations, random block scaling, and g smoothed

    Momentum replaces the average over copies, so each gradient is evaluated at an updated iterate.

    Returns:
        An attack that costs `steps` gradient evaluations.

    Example:
        >>> x = ja.perturb(ja.transfer.strongest(), model, images, labels, ja.Linf(0.2))
        >>> print(np.median(x, axis=(1, 2)).argmax(axis=1) != labels)  # on another model
        [ True False]
    """
    # With one copy per step, the paper's rotations or added noise make the gradient too noisy.
    transforms = BlockShuffle(1, degrees=10.0, zoom=1.25), TranslationSmoothing(2.0), Momentum()
    return recipe(*transforms, steps=steps, relative_step=1 / steps if 0 < steps < 8 else 1 / 8)
